"""Tunnels' status in Prometheus' text format."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tunnelkit.model.status import Cause, State, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

CAUSES = get_args(Cause)
"""Every cause is reported even at 0, because to Prometheus a series that first appears at 1 has not increased."""


def render(tunnels: Sequence[Status]) -> bytes:
    """Return the `/metrics` page for these tunnels."""
    return generate_latest(_Snapshot(tunnels))


@dataclass
class _Snapshot(Collector):
    """The metrics of these tunnels, at one moment."""

    tunnels: Sequence[Status]

    def collect(self) -> Iterator[Metric]:
        tunnel = ["tunnel"]
        forward = ["tunnel", "forward"]
        up = GaugeMetricFamily("tunnelkit_link_up", "1 while a link is up.", labels=tunnel)
        state = GaugeMetricFamily("tunnelkit_link_state", "1 for the link's state.", labels=[*tunnel, "state"])
        ready = GaugeMetricFamily("tunnelkit_ready", "1 while the tunnel is ready.", labels=tunnel)
        reconnects = CounterMetricFamily("tunnelkit_reconnects", "Links made after the first.", labels=tunnel)
        failovers = CounterMetricFamily("tunnelkit_failovers", "Moves to another gateway.", labels=tunnel)
        resumed = CounterMetricFamily("tunnelkit_resumed", "Times that a connection outlived a link.", labels=tunnel)
        links = GaugeMetricFamily("tunnelkit_links", "Live links.", labels=[*tunnel, "gateway", "state"])
        trip = GaugeMetricFamily("tunnelkit_round_trip_seconds", "The shortest seen.", labels=[*tunnel, "gateway"])
        healthy = GaugeMetricFamily("tunnelkit_instances", "Healthy ones of a consul:// target.", labels=forward)
        now_open = GaugeMetricFamily("tunnelkit_open_connections", "Clients connected now.", labels=forward)
        total = CounterMetricFamily("tunnelkit_connections", "Clients accepted.", labels=forward)
        moved = CounterMetricFamily("tunnelkit_bytes", "Bytes to and from the gateway.", labels=[*forward, "direction"])
        errors = CounterMetricFamily("tunnelkit_errors", "Connections that failed.", labels=[*forward, "cause"])
        for status in self.tunnels:
            name = status.name or "default"
            up.add_metric([name], status.state == "up")
            ready.add_metric([name], status.ready)
            reconnects.add_metric([name], status.reconnects)
            resumed.add_metric([name], status.resumed)
            failovers.add_metric([name], status.failovers)
            for (gateway, link_state), count in Counter((link.gateway, link.state) for link in status.links).items():
                links.add_metric([name, gateway, link_state], count)
            for gateway, seconds in _round_trips(status).items():
                trip.add_metric([name, gateway], seconds)
            for candidate in get_args(State):
                state.add_metric([name, candidate], status.state == candidate)
            for each in status.forwards:
                now_open.add_metric([name, each.name], each.connections)
                total.add_metric([name, each.name], each.connections_total)
                moved.add_metric([name, each.name, "sent"], each.bytes_sent)
                moved.add_metric([name, each.name, "received"], each.bytes_received)
                if each.instances is not None:
                    healthy.add_metric([name, each.name], len(each.instances))
                for cause, count in {**dict.fromkeys(CAUSES, 0), **each.errors}.items():
                    errors.add_metric([name, each.name, cause], count)
        yield from (
            up,
            state,
            ready,
            reconnects,
            failovers,
            resumed,
            links,
            trip,
            healthy,
            now_open,
            total,
            moved,
            errors,
        )


def _round_trips(status: Status) -> dict[str, float]:
    measured = [(link.round_trip_ms / 1000, link.gateway) for link in status.links]
    return {gateway: seconds for seconds, gateway in sorted(measured, reverse=True)}
