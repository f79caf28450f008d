"""The steps of `doctor` up to the login, for each hop: every jump host, and then the gateway."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tunnelkit.config import values
from tunnelkit.config.plan import ONE_ATTEMPT, Plan
from tunnelkit.config.setting import revealed
from tunnelkit.config.settings import SETTINGS
from tunnelkit.control.local import LocalHandle
from tunnelkit.doctor.routes import RouteChecks
from tunnelkit.doctor.steps import SettingInForce, Step, Stopwatch
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import AuthError, HostKeyError, SettingsError, TunnelError
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.events import PromptHandler
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.chain import Hop, plan_chains
from tunnelkit.ssh.config_forwards import forwards_of
from tunnelkit.ssh.ssh_config.host_config import HostConfig

_STEP_OF = {SettingsError: "config", HostKeyError: "host key", AuthError: "login"}
_NO_CONTROL_MASTER = (
    "ControlMaster has no effect here: tunnelkit logs in by itself. To log in once for many commands, "
    "use a named tunnel: `tunnelkit open --detach --name NAME`, then @NAME in place of the gateway."
)
# These keywords of ssh_config are shown where they are set, each from its member of HostConfig.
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


class Doctor:
    """Examines a plan by logging in to each of its gateways, and then checking its routes and forwards there.

    Each step goes to `on_step`. `hosts` are the hosts to check against the plan's routes. Use a Doctor only once.
    """

    def __init__(
        self,
        plan: Plan,
        on_step: Callable[[Step], None],
        on_prompt: PromptHandler | None,
        hosts: Sequence[Endpoint] = (),
    ) -> None:
        self._plan = plan
        self._hosts = hosts
        self._on_step = on_step
        self._on_prompt = on_prompt
        self._stopwatch = Stopwatch()
        self._ahead: list[tuple[Hop | None, str]] = [(None, "config")]

    async def examine(self) -> TunnelError | None:
        """Report each step as it ends, for one gateway after another, and return the first failure."""
        try:
            chains = await in_thread(plan_chains, self._plan)
        except TunnelError as error:
            return self._failed(error)
        failures = [await self._examine_chain(chain, chains[0][-1].config) for chain in chains]
        return next((failure for failure in failures if failure is not None), None)

    async def _examine_chain(self, chain: list[Hop], first_config: HostConfig) -> TunnelError | None:
        plan = self._plan.through(chain[-1].typed)
        once = (ONE_ATTEMPT, *plan.settings.ssh_option)
        pins = tuple(pin for pin in plan.settings.host_key if any(hop.is_meant_by(pin) for hop in chain))
        engine = Engine(
            plan.with_settings(
                connect_retries=0, ssh_option=once, check=False, links=1, host_key=pins
            ).without_forwards(),
            on_prompt=self._on_prompt,
        )
        try:
            specs = forwards_of(plan, first_config)
            for hop in chain:
                self._passed(hop, "config", f"{hop.user}@{hop.address}", tuple(_masked(_choices(hop, plan), chain)))
                if hop.config.control_master or hop.config.control_path:
                    self._passed(hop, "note", _NO_CONTROL_MASTER)
            self._ahead = [(hop, step) for hop in chain for step in _steps(hop, hop is chain[0])]
            self._ahead += [(chain[-1], "resume")] * plan.settings.resume
            await engine.start(trace=self._traced)
            self._traced(chain[-1], "resume", "the far end runs, and its socket can be reached")
            checks = RouteChecks(LocalHandle(engine), str(chain[-1]), self._on_step)
            await checks.examine_routes(plan.settings, self._hosts)
            return await checks.examine(specs)
        except TunnelError as error:
            return self._failed(error)
        finally:
            await engine.close()

    def _failed(self, error: TunnelError) -> TunnelError:
        """Report `error` as the failure of the step that it belongs to, and return it.

        That is the next step that has not passed, unless the error's type names another. The type is needed because
        errors can come out of order: a private key, for example, is loaded before the first connection is made.
        """
        wanted = next((step for kind, step in _STEP_OF.items() if isinstance(error, kind)), None)
        where, step = next((p for p in self._ahead if wanted in (None, p[1])), (None, wanted or "login"))
        self._on_step(Step(step, str(where) if where else None, False, self._stopwatch.lap(), str(error)))
        return error

    def _traced(self, hop: Hop, step: str, detail: str) -> None:
        """Report a step of the login as passed, unless it was already reported or is not expected."""
        # A step can be traced twice, because a hop may be dialled again to settle its host key.
        if (hop, step) in self._ahead:
            self._ahead.remove((hop, step))
            self._passed(hop, step, detail)

    def _passed(self, hop: Hop, step: str, detail: str, settings: tuple[SettingInForce, ...] = ()) -> None:
        self._on_step(Step(step, str(hop), True, self._stopwatch.lap(), detail, settings))


def _steps(hop: Hop, is_first: bool) -> list[str]:
    is_direct = is_first and hop.config.proxy_command is None
    return ["dns", "tcp", "host key", "login"] if is_direct else ["tcp", "host key", "login"]


def _choices(hop: Hop, plan: Plan) -> list[SettingInForce]:
    """Return the settings and ssh_config keywords that apply to a hop, each with where its value came from."""
    config = hop.config
    given = {name: origin.text for name, origin in plan.origins.items()} if hop.is_gateway else {}
    typed = {"hostname": True, "user": "@" in hop.typed, "port": hop.typed.endswith(f":{config.port}")}
    choices = []
    for name, was_typed in typed.items():
        origin = given.get(name) or config.origins.get(name) or ("as typed" if was_typed else "the default")
        choices.append(SettingInForce(name, str(getattr(config, name)), origin))
    choices += [
        SettingInForce(name, _shown_setting(plan, name), origin) for name, origin in given.items() if name not in typed
    ]
    return choices + [
        SettingInForce(keyword, _text(getattr(config, member)), config.origins[keyword])
        for keyword, member in _SHOWN_KEYWORDS.items()
        if keyword in config.origins
    ]


def _masked(choices: list[SettingInForce], chain: list[Hop]) -> list[SettingInForce]:
    for hop in chain:
        choices = [replace(choice, value=hop.masked(choice.value)) for choice in choices]
    return choices


def _shown_setting(plan: Plan, name: str) -> str:
    value = revealed(getattr(plan.settings, name))
    if name == "key" and isinstance(value, tuple):
        return ", ".join("(text)" if values.is_inline_key(key) else key for key in value)
    if name == "known_hosts" and isinstance(value, tuple):
        return ", ".join("(lines)" if values.is_known_hosts_text(source) else source for source in value)
    return "(secret)" if SETTINGS[name].secret else _text(value)


def _text(value: object) -> str:
    return ", ".join(value) if isinstance(value, tuple) else str(value)
