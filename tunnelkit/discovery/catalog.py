"""Keeping the instances behind a tunnel's `consul://` targets up to date."""

import contextlib
import weakref
from collections import Counter
from collections.abc import AsyncGenerator

import anyio.abc
import httpx2

from tunnelkit.discovery.consul_api import ConsulAPI
from tunnelkit.discovery.health import instance_from_json, weight_from_json
from tunnelkit.discovery.watch import Outcome, Watches
from tunnelkit.errors import TunnelError
from tunnelkit.forward.instances import Instances
from tunnelkit.http.rest import Params
from tunnelkit.links.pool import LinkPool
from tunnelkit.model.addresses import Endpoint, Service, is_host, parse_endpoint
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.opener import Opener
from tunnelkit.relay.stream import Stream, StreamSet
from tunnelkit.ssh.link import Link

MAX_INSTANCES = 1000
"""Instances of one service that take clients. Any others are left out."""

MAX_CONNECTIONS = 30
"""Connections from one tunnel to the agent, however many services it follows."""

MAX_BLOCKING = 10
"""Services that are followed with a blocking query. The other connections are for polls, and for clients' queries."""

_TIMEOUT = 15.0
"""Seconds for which the agent may stay silent, beyond the wait of a blocking query."""


class Catalog:
    """One tunnel's Consul client, with a watch for each service that the tunnel follows.

    All queries use one link. When that link dies, falls silent or is replaced, changes may be missed, so the catalog
    tells every `Instances` and starts again on the next link that answers. Its queries never cause a dial, and do not
    count as use of the tunnel. The constructor raises SettingsError for bad Consul settings.
    """

    _link: Link

    def __init__(self, address: str | None, opener: Opener, pool: LinkPool) -> None:
        self.followed: weakref.WeakValueDictionary[Service, Instances] = weakref.WeakValueDictionary()
        """The services that are followed. The references are weak, so a watch ends once nobody needs its answers."""
        self._opener = opener
        self._pool = pool
        self._streams = StreamSet(Counters())
        self._api = ConsulAPI(self, address, timeout=_TIMEOUT, max_connections=MAX_CONNECTIONS)
        self._watches = Watches(self._api, MAX_BLOCKING)
        self._group: anyio.abc.TaskGroup | None = None

    def add(self, instances: Instances) -> None:
        """Keep one service's list of `instances` up to date, for as long as somebody else holds a reference to it."""
        self.followed[instances.service] = instances
        self._start_watch(instances)

    async def run(self) -> None:
        """Run the watches on one link after another, until cancelled."""
        try:
            while True:
                await self._pool.changes.until(lambda: any(map(_is_serving, self._pool.links)))
                self._link = await self._pool.wait_for_link()
                await self._watch_until_outage()
                await self._api.transport.aclose()  # The idle connections in its pool run over the old link.
        finally:
            self._streams.close()

    async def connect(self, target: str) -> Stream:
        """Open a stream to the agent on the catalog's link. The HTTP transport calls this for each connection."""
        channel = await self._opener.open_on(self._link, parse_endpoint(target), self._streams.counters)
        self._opener.channels.discard(channel)  # Otherwise a tunnel that is closing would wait for the query to end.
        return Stream(channel, self._streams)

    async def _watch_until_outage(self) -> None:
        async with anyio.create_task_group() as self._group:
            # The loop is over the keys, because a variable that held an `Instances` would keep it alive.
            for service in self.followed:
                self._start_watch(self.followed[service])
            await self._pool.changes.until(lambda: not _is_serving(self._link))
            self._group.cancel_scope.cancel()
            self._group = None
            for instances in self.followed.values():
                instances.note_outage()

    def _start_watch(self, instances: Instances) -> None:
        if self._group is not None:
            instances.note_outage()  # A wait that timed out while there was no link says nothing about Consul.
            service = instances.service
            params: Params = {"tag": list(service.tags), **({"dc": service.datacenter} if service.datacenter else {})}
            outcomes = self._watches.follow(f"/v1/health/service/{service.name}", params, instances.answer_wanted)
            self._group.start_soon(self._pass_on, outcomes, weakref.ref(instances))

    async def _pass_on(self, outcomes: AsyncGenerator[Outcome, None], reference: weakref.ref[Instances]) -> None:
        """Give each outcome of a watch to its `Instances`, until that is no longer in use."""
        async with contextlib.aclosing(outcomes):
            async for outcome in outcomes:
                if not self._report(outcome, reference()):
                    return

    def _report(self, outcome: Outcome, instances: Instances | None) -> bool:
        """Give one outcome to `instances`, and return whether its watch is to go on."""
        if instances is None or not _is_serving(self._link):
            # A query that failed with its link says nothing about Consul.
            return False
        try:
            instances.note_answer(self._weights(outcome.result), outcome.as_of)
        except TunnelError as error:
            instances.note_failure(error, outcome.as_of)
        return True

    def _weights(self, result: httpx2.Response | TunnelError) -> dict[Endpoint, int]:
        """Return the weight of each instance that serves. Raises the query's error, or one for a malformed reply."""
        if isinstance(result, TunnelError):
            raise result
        weights: Counter[Endpoint] = Counter()
        with self._api.reading(result) as items:
            for item in items:
                instance = instance_from_json(item)
                weight = weight_from_json(item)
                if weight is not None and is_host(instance.address) and 0 < instance.port < 65536:
                    weights[Endpoint(instance.address, instance.port)] += weight
        return {place: weights[place] for place in sorted(weights, key=str)[:MAX_INSTANCES]}


def _is_serving(link: Link) -> bool:
    return link.is_answering and not link.is_retired
