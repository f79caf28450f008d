"""The steps of `doctor` that come after the login: each forward's listener, and its target."""

from collections.abc import Callable, Sequence

from tunnelkit.control.attachment import Attachment
from tunnelkit.errors import ListenError, TargetError, TunnelError
from tunnelkit.model.addresses import ForwardSpec, Target, parse_target
from tunnelkit.model.status import ForwardStatus
from tunnelkit.service.holders import holder_of, with_holder
from tunnelkit.service.link import Linked
from tunnelkit.service.steps import Step, Stopwatch


async def examine_running(
    tunnel: Attachment, more: Sequence[ForwardSpec], on_step: Callable[[Step], None]
) -> TunnelError | None:
    """Check a running tunnel's forwards, and `more`, over its own link. Returns the first failure."""
    status = tunnel.status()
    hop = f"gateway {status.gateway}"
    on_step(Step("login", hop, True, 0.0, f"the running tunnel {status.name} is {status.state}"))
    checks = ForwardChecks(tunnel, hop, on_step)
    for forward in status.forwards:
        await checks.examine_held(forward)
    failure = await checks.examine(more)
    if failure is None and status.reason is not None:  # A reverse forward is still waiting for its port.
        failure = ListenError(status.reason)
        on_step(Step("listen", hop, False, 0.0, status.reason))
    return failure


class ForwardChecks:
    """Owns the first failure. It goes on after one, as each forward may have a fault of its own."""

    def __init__(self, tunnel: Linked, hop: str, on_step: Callable[[Step], None]) -> None:
        self._tunnel = tunnel
        self._hop = hop
        self._on_step = on_step
        self._failure: TunnelError | None = None
        self._has_told_of_forwarding = False
        self._stopwatch = Stopwatch()

    async def examine(self, specs: Sequence[ForwardSpec]) -> TunnelError | None:
        """Returns the first failure so far."""
        for spec in specs:
            await self._listen(spec)
            if spec.kind == "local" and spec.target is not None:
                await self._reach(spec.target)
        return self._failure

    async def examine_held(self, forward: ForwardStatus) -> None:
        self._passed("listen", f"{forward.name} has {forward.address}")
        if forward.kind == "local" and forward.target is not None:
            await self._reach(parse_target(forward.target))

    async def _listen(self, spec: ForwardSpec) -> None:
        try:
            await self._tunnel.add(spec)
        except TunnelError as error:
            holder = await holder_of(error)
            wanted = (self._tunnel.status().gateway, spec.target and str(spec.target))
            if holder is not None and (holder[0].gateway, holder[1].target) == wanted:
                self._passed("listen", f"the running tunnel {holder[0].name} has {holder[1].address}")
            else:
                self._failed("listen", await with_holder(error))
        else:
            added = self._tunnel.status().forwards[-1]
            self._passed("listen", f"{added.name} can have {added.address}")

    async def _reach(self, target: Target) -> None:
        failure = None
        try:
            await self._tunnel.probe(target)
        except TunnelError as error:
            if not isinstance(error, TargetError) or error.reason == "prohibited":
                return self._failed("forwarding", error)
            failure = error
        if not self._has_told_of_forwarding:
            self._has_told_of_forwarding = True
            self._on_step(Step("forwarding", self._hop, True, 0.0, "allowed"))
        if failure is None:
            self._passed("target", f"{target} takes connections")
        else:
            self._failed("target", failure)

    def _passed(self, step: str, detail: str) -> None:
        self._on_step(Step(step, self._hop, True, self._stopwatch.lap(), detail))

    def _failed(self, step: str, error: TunnelError) -> None:
        self._failure = self._failure or error
        self._on_step(Step(step, self._hop, False, self._stopwatch.lap(), str(error)))
