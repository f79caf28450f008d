"""The search for a link while there is none: a race in which each gateway keeps trying by its own rules."""

import logging
from collections.abc import Callable, Sequence

import anyio

from tunnelkit.errors import TunnelError
from tunnelkit.links.dialler import Demand, Dialler
from tunnelkit.links.race import race
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.turns import Turns

log = logging.getLogger(__name__)

_POLL = 0.5


class Search:
    """Owns who is still dialling, and the errors that have yet to be told. It is used once."""

    def __init__(self, diallers: Sequence[Dialler], demand: Demand, retries: float | None) -> None:
        self._diallers = diallers
        self._demand = demand
        self._retries = retries
        self._dialling: set[Dialler] = set()
        self._taken_out: list[TunnelError] = []
        self._has_run_out = True

    async def run(self, on_link: Callable[[Dialler, Link], None]) -> bool:
        """Until there is a link, or none is wanted. Returns True if instead every gateway has given up."""
        await race(self._diallers, self._take_part, on_link)
        return self._has_run_out

    async def _take_part(self, dialler: Dialler, turns: Turns, on_delay: Callable[[], None]) -> Link | None:
        try:
            link = await self._insist(dialler, turns, on_delay)
        except TunnelError as error:
            if dialler.is_out and not all(each.is_out for each in self._diallers):
                self._taken_out.append(error)
                if self._retries != 0:  # Otherwise the outcome is near, and a failure will give every cause.
                    self._tell_of_those_taken_out()
            raise
        self._has_run_out = False
        self._tell_of_those_taken_out()
        return link

    async def _insist(self, dialler: Dialler, turns: Turns, on_delay: Callable[[], None]) -> Link | None:
        """On demand, a client may come after this one has stopped for want of any, and before the others have."""
        while True:
            self._dialling.add(dialler)
            try:
                if link := await dialler.insist(turns, on_delay, self._retries):
                    return link
            finally:
                self._dialling.remove(dialler)
            while not self._demand.wants_link:
                if not self._dialling:
                    return None
                await anyio.sleep(_POLL)

    def _tell_of_those_taken_out(self) -> None:
        while self._taken_out:
            log.error("%s\nThat gateway is not tried again.", self._taken_out.pop(0))
