"""Tunnels' status in Prometheus' text format."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from tunnelkit.model.status import Cause, State, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

CAUSES = get_args(Cause)
"""The values of the `cause` label on the errors metric.

Each is reported even at 0, because Prometheus sees no increase in a series that first appears at 1.
"""


_METRICS = {
    "link_up": ("gauge", "1 while a link is up."),
    "link_state": ("gauge", "1 for the state that the tunnel is in."),
    "ready": ("gauge", "1 while the tunnel is ready."),
    "reconnects": ("counter", "Links made after the first."),
    "failovers": ("counter", "Moves to another gateway."),
    "resumed": ("counter", "Times that a connection outlived a link."),
    "links": ("gauge", "Live links."),
    "round_trip_seconds": ("gauge", "The shortest seen."),
    "instances": ("gauge", "Healthy ones of a consul:// target."),
    "open_connections": ("gauge", "Clients connected now."),
    "connections": ("counter", "Clients accepted."),
    "bytes": ("counter", "Bytes to and from the gateway."),
    "errors": ("counter", "Connections that failed."),
}
"""The type and the help of each metric, by its name after `tunnelkit_`."""


def render(tunnels: Sequence[Status]) -> bytes:
    """Return the `/metrics` page for these tunnels."""
    return generate_latest(_Snapshot(tunnels))


@dataclass
class _Snapshot(Collector):
    """The metrics of these tunnels, at one moment."""

    tunnels: Sequence[Status]

    def collect(self) -> Iterable[Metric]:
        metrics = {name: Metric(f"tunnelkit_{name}", text, kind) for name, (kind, text) in _METRICS.items()}
        for status in self.tunnels:
            for name, labels, value in _samples(status):
                suffix = "_total" if metrics[name].type == "counter" else ""
                metrics[name].add_sample(
                    metrics[name].name + suffix, {"tunnel": status.name or "default"} | labels, value
                )
        return metrics.values()


def _samples(status: Status) -> Iterator[tuple[str, dict[str, str], float]]:
    """Yield a tunnel's samples: the metric's name, the labels beside `tunnel`, and the value."""
    yield "link_up", {}, status.state == "up"
    yield "ready", {}, status.ready
    yield "reconnects", {}, status.reconnects
    yield "resumed", {}, status.resumed
    yield "failovers", {}, status.failovers
    for (gateway, state), count in Counter((link.gateway, link.state) for link in status.links).items():
        yield "links", {"gateway": gateway, "state": state}, count
    for gateway in dict.fromkeys(link.gateway for link in status.links):
        shortest = min(link.round_trip_ms for link in status.links if link.gateway == gateway)
        yield "round_trip_seconds", {"gateway": gateway}, shortest / 1000
    for candidate in get_args(State):
        yield "link_state", {"state": candidate}, status.state == candidate
    for each in status.forwards:
        forward = {"forward": each.name}
        yield "open_connections", forward, each.connections
        yield "connections", forward, each.connections_total
        yield "bytes", forward | {"direction": "sent"}, each.bytes_sent
        yield "bytes", forward | {"direction": "received"}, each.bytes_received
        if each.instances is not None:
            yield "instances", forward, len(each.instances)
        for cause, count in {**dict.fromkeys(CAUSES, 0), **each.errors}.items():
            yield "errors", forward | {"cause": cause}, count
