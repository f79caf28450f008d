"""The gateways of one tunnel, ready to be dialled."""

import math
from collections.abc import Sequence
from functools import partial

from tunnelkit.config.plan import Plan
from tunnelkit.engine.reporter import Reporter
from tunnelkit.model.events import Audience, PromptHandler
from tunnelkit.runtime.tasks import CrashHandler
from tunnelkit.ssh.agent_filter import AgentFilter
from tunnelkit.ssh.carrier import Trace
from tunnelkit.ssh.chain import Hop, plan_chain
from tunnelkit.ssh.dial import DialContext
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.login.keyring import Keyring
from tunnelkit.ssh.supplies import Supplies


class GatewaySet:
    """Makes a tunnel's gateways, and owns the keyring that they share and the filtered agent of each."""

    def __init__(self, reporter: Reporter, on_prompt: PromptHandler | None, on_crash: CrashHandler) -> None:
        self._on_crash = on_crash
        self._reporter = reporter
        self.audience = Audience(on_prompt, reporter.notice)
        self.supplies = Supplies()
        """A program may replace these before the tunnel starts."""
        self._keyring = Keyring()
        self._agents: list[AgentFilter] = []

    async def prepare(
        self, plan: Plan, chains: Sequence[Sequence[Hop]], trace: Trace, audience: Audience | None = None
    ) -> list[Gateway]:
        """Return a gateway for each chain of hops. An `audience` replaces the tunnel's own. Raises SettingsError."""
        on_prompt, on_notice = audience or self.audience
        gateways = []
        for chain in chains:
            agent = AgentFilter(chain[-1], self._reporter.agent_signed, self._on_crash)
            self._agents.append(agent)
            context = DialContext(on_prompt, on_notice, trace, self._keyring, self.supplies, await agent.start())
            gateway = Gateway(chain, context)
            if plan.settings.on_demand:  # It may have started on another network, or on none.
                gateway.replan = partial(plan_chain, plan, chain[-1].typed)
            gateways.append(gateway)
        return gateways

    def close(self) -> None:
        for agent in self._agents:
            agent.close()


def first_retries(plan: Plan, gateway: Gateway) -> float:
    """Return how many more tries the first dial gets, from `connect_retries` or else from ssh_config."""
    if "connect_retries" not in plan.origins:
        return math.inf if plan.as_ssh and plan.as_ssh.keeps_trying else gateway.hop.config.connection_attempts - 1
    retries = plan.settings.connect_retries
    return math.inf if retries == "forever" else retries
