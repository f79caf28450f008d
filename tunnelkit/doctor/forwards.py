"""The steps of `doctor` that come after the login: each forward's listener, and its target."""

from collections.abc import Callable, Sequence

from tunnelkit.control.handle import TunnelHandle
from tunnelkit.doctor.steps import Step, Stopwatch
from tunnelkit.errors import TargetError, TunnelError
from tunnelkit.model.addresses import ForwardSpec, Target, parse_target
from tunnelkit.model.status import ForwardStatus
from tunnelkit.named.holders import holder_of, with_holder


class ForwardChecks:
    """Checks forwards through a connected tunnel, and passes each step to `on_step`, labelled with the gateway `hop`.

    A failure does not stop the checks, and the first one is kept. The caller closes the tunnel's handle, which removes
    the forwards that were added here.
    """

    def __init__(self, tunnel: TunnelHandle, hop: str, on_step: Callable[[Step], None]) -> None:
        self._tunnel = tunnel
        self._hop = hop
        self._on_step = on_step
        self._failure: TunnelError | None = None
        self._has_told_of_forwarding = False
        self._stopwatch = Stopwatch()

    async def examine(self, specs: Sequence[ForwardSpec]) -> TunnelError | None:
        """Add each forward and connect to its target. Return the first failure of all checks so far."""
        for spec in specs:
            await self._listen(spec)
            if spec.kind == "local" and spec.target is not None:
                await self._reach(spec.target)
        return self._failure

    async def examine_held(self, forward: ForwardStatus) -> None:
        """Check a forward that the running tunnel already has: report its listener, and connect to its target."""
        self._passed("listen", f"{forward.name} has {forward.address}")
        if forward.kind == "local" and forward.target is not None:
            await self._reach(parse_target(forward.target))

    async def _listen(self, spec: ForwardSpec) -> None:
        try:
            (added,) = await self._tunnel.add([spec])
        except TunnelError as error:
            holder = await holder_of(error)
            wanted = (self._tunnel.plan.shown_gateway, spec.target and str(spec.target))
            if holder is not None and (holder[0].gateway, holder[1].target) == wanted:
                self._passed("listen", f"the running tunnel {holder[0].name} has {holder[1].address}")
            else:
                self._failed("listen", await with_holder(error))
        else:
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
