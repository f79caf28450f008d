"""Following a service's healthy instances with Consul's blocking queries, through the tunnel."""

import logging
import weakref

from tunnelkit.discovery.consul_api import API
from tunnelkit.discovery.health import instance_from_json
from tunnelkit.discovery.pacing import Pacer, next_index
from tunnelkit.errors import TunnelError
from tunnelkit.forward.instances import Instances
from tunnelkit.links.pool import LinkPool
from tunnelkit.model.addresses import Endpoint, is_host, parse_endpoint
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.opener import Opener
from tunnelkit.relay.stream import Stream, StreamSet
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)

MAX_INSTANCES = 1000
WAIT = 60
"""Seconds for which Consul holds a query. A watch that nobody needs any more ends within this time."""
_TIMEOUT = 15.0
"""Beyond WAIT. Consul adds up to a sixteenth to that."""


class Watch:
    """Owns the queries about one service. They never cause a dial, and count as no use of the tunnel.

    It holds its Instances weakly, and ends once nobody else does. Raises SettingsError for bad Consul settings.
    """

    _link: Link

    def __init__(self, instances: Instances, address: str | None, opener: Opener, pool: LinkPool) -> None:
        self._instances = weakref.ref(instances)
        self._service = instances.service
        self._opener = opener
        self._pool = pool
        self._streams = StreamSet(Counters())
        self._problem = ""
        self._api = API(self, address, datacenter=self._service.datacenter or None, timeout=_TIMEOUT)

    async def connect(self, target: str) -> Stream:
        """For the transport."""
        agent = parse_endpoint(target)
        channel = await self._opener.open_on(self._link, agent, self._streams.counters)
        self._opener.channels.discard(channel)  # A tunnel that is closing would wait for it to end.
        return Stream(channel, self._streams)

    async def run(self) -> None:
        try:
            while self._instances() is not None:
                self._link = await self._pool.wait_for_link()
                with self._pool.unless_overtaken(self._link):
                    await self._follow(self._link)
                await self._api.transport.aclose()  # Its idle connections are of the old link.
        finally:
            self._streams.close()

    async def _follow(self, link: Link) -> None:
        index = 0
        pacer = Pacer()
        while not link.is_dead and self._instances() is not None:
            await pacer.wait()
            try:
                index = await self._ask(index)
                pacer.succeeded()
            except TunnelError as error:
                index = 0
                pacer.failed()
                if not link.is_dead:
                    self._failed(error)

    async def _ask(self, index: int) -> int:
        """Wait for an answer that is newer than `index`, pass it on, and return the index to wait from next."""
        service = self._service
        params: dict[str, str | int | list[str]] = {"passing": "true", "tag": list(service.tags)}
        if index:
            params |= {"index": index, "wait": f"{WAIT}s"}
        reply = await self._api.request(
            "GET", f"/v1/health/service/{service.name}", params=params, wait=WAIT * bool(index)
        )
        with self._api.reading(reply) as items:
            latest = int(reply.headers["X-Consul-Index"])
            places = {Endpoint(each.address, each.port) for each in map(instance_from_json, items)}
            healthy = sorted((each for each in places if is_host(each.host) and 0 < each.port < 65536), key=str)
            del healthy[MAX_INSTANCES:]
        if instances := self._instances():
            if healthy != list(instances.healthy) or self._problem:
                log.info("%s has %d healthy instance(s).", service, len(healthy))
            instances.answered(healthy)
        self._problem = ""
        return next_index(index, latest)

    def _failed(self, error: TunnelError) -> None:
        if not self._problem:
            self._problem = str(error)
            log.warning("Cannot ask Consul about %s; its last answer stands. %s", self._service, error)
        if instances := self._instances():
            instances.failed_to_ask(error)
