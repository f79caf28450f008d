"""Walking the way to a gateway and its targets step by step, to find the first that fails."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from tunnelkit.config import values
from tunnelkit.config.addresses import ForwardSpec
from tunnelkit.config.request import Request
from tunnelkit.config.settings import SETTINGS
from tunnelkit.errors import AuthError, HostKeyError, SettingsError, TargetError, TunnelError
from tunnelkit.events import PromptHandler
from tunnelkit.offload import in_thread
from tunnelkit.ssh.route import Hop, configured_forwards, plan_route
from tunnelkit.tunnel import Tunnel

_STEP_OF = {SettingsError: "config", HostKeyError: "host key", AuthError: "login"}
_SHOWN_KEYWORDS = {
    "proxyjump": "proxy_jump",
    "proxycommand": "proxy_command",
    "identityfile": "identity_files",
    "identitiesonly": "identities_only",
    "identityagent": "identity_agent",
    "certificatefile": "certificate_files",
    "forwardagent": "forward_agent",
    "stricthostkeychecking": "strict_host_key_checking",
    "userknownhostsfile": "user_known_hosts_files",
    "hostkeyalias": "host_key_alias",
    "revokedhostkeys": "revoked_host_keys",
    "connecttimeout": "connect_timeout",
    "serveraliveinterval": "server_alive_interval",
}


@dataclass(frozen=True)
class Choice:
    """A setting in force, and where it came from."""

    name: str
    value: str
    origin: str


@dataclass(frozen=True)
class Step:
    step: str
    """config, dns, tcp, host key, login, listen, forwarding or target."""
    hop: str | None
    ok: bool
    seconds: float
    detail: str
    """What was found; for a failure, its cause and its fix."""
    settings: tuple[Choice, ...] = ()


class Doctor:
    def __init__(self, request: Request, on_step: Callable[[Step], None], on_prompt: PromptHandler | None) -> None:
        self._request, self._on_step, self._on_prompt = request, on_step, on_prompt
        self._since = time.monotonic()
        self._ahead: list[tuple[Hop | None, str]] = [(None, "config")]

    async def examine(self) -> TunnelError | None:
        """Report each step as it ends, and return the first failure."""
        settings = replace(self._request.settings, connect_retries=0, check=False)
        tunnel = Tunnel(replace(self._request, settings=settings).without_forwards(), on_prompt=self._on_prompt)
        try:
            route = await in_thread(plan_route, self._request.gateway, settings)
            specs = self._request.forwards or configured_forwards(route[-1])
            for hop in route:
                self._passed(hop, "config", f"{hop.config.user}@{hop.address}", tuple(_choices(hop)))
            self._ahead = [(hop, step) for hop in route for step in _steps(hop, hop is route[0])]
            await tunnel._start(trace=self._traced)
            for number, spec in enumerate(specs):
                await self._examine_forward(tunnel, route[-1], spec, first=not number)
        except TunnelError as error:
            # A key is loaded before dialling, and a host key is judged before its step is reported.
            wanted = next((step for kind, step in _STEP_OF.items() if isinstance(error, kind)), None)
            where, step = next((p for p in self._ahead if wanted in (None, p[1])), (None, wanted or "login"))
            self._on_step(Step(step, str(where) if where else None, False, self._lap(), str(error)))
            return error
        finally:
            await tunnel.aclose()
        return None

    async def _examine_forward(self, tunnel: Tunnel, gateway: Hop, spec: ForwardSpec, first: bool) -> None:
        self._ahead = [(gateway, "listen")]
        forward = await tunnel._add(spec)
        await forward._settle(link := await tunnel._supervisor.wait_for_link(tunnel._hub.hold_deadline()))
        self._passed(gateway, "listen", f"{spec.name} can have {forward.address}")
        if spec.kind == "local" and spec.target is not None:
            self._ahead, failure = [(gateway, "forwarding")], None
            try:
                channel = await tunnel._hub.connect_on(link, spec.target, forward._counters)
                if channel is None:
                    raise link.error
                channel.discard()
            except TargetError as error:
                if error.reason == "prohibited":
                    raise
                failure = error
            if first:
                self._on_step(Step("forwarding", str(gateway), True, 0.0, "allowed"))
            self._ahead = [(gateway, "target")]
            if failure is not None:
                raise failure
            self._passed(gateway, "target", f"{spec.target} takes connections")

    def _traced(self, hop: Hop, step: str, detail: str) -> None:
        if (hop, step) in self._ahead:  # a hop is dialled again while its host key is being settled
            self._ahead.remove((hop, step))
            self._passed(hop, step, detail)

    def _passed(self, hop: Hop, step: str, detail: str, settings: tuple[Choice, ...] = ()) -> None:
        self._on_step(Step(step, str(hop), True, self._lap(), detail, settings))

    def _lap(self) -> float:
        before, self._since = self._since, time.monotonic()
        return round(self._since - before, 4)


def _steps(hop: Hop, is_first: bool) -> list[str]:
    return ["dns"] * (is_first and hop.config.proxy_command is None) + ["tcp", "host key", "login"]


def _choices(hop: Hop) -> list[Choice]:
    config, given = hop.config, hop.settings.origins if hop.is_gateway else {}
    typed = {"hostname": True, "user": "@" in hop.typed, "port": hop.typed.endswith(f":{config.port}")}
    choices = [
        Choice(name, str(getattr(config, name)), given.get(name) or config.origins.get(name) or fallback)
        for name in typed
        for fallback in ["as typed" if typed[name] else "the default"]
    ]
    for name, origin in given.items():
        value = getattr(hop.settings, name)
        if name == "key":
            value = tuple("(text)" if values.is_inline_key(key) else key for key in value)
        elif name == "known_hosts":
            value = tuple("(lines)" if values.is_known_hosts_text(source) else source for source in value)
        elif SETTINGS[name].secret:
            value = "(secret)"
        if name not in typed:
            choices.append(Choice(name, _text(value), origin))
    return choices + [
        Choice(keyword, _text(getattr(config, member)), config.origins[keyword])
        for keyword, member in _SHOWN_KEYWORDS.items()
        if keyword in config.origins
    ]


def _text(value: object) -> str:
    return ", ".join(value) if isinstance(value, tuple) else str(value)
