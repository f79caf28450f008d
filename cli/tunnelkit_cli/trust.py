"""`tunnelkit trust`."""

from dataclasses import replace

from tunnelkit.ssh.chain import Hop, plan_chains
from tunnelkit_cli import output
from tunnelkit_cli.options import LISTENER_SETTINGS, Flags, Gateway, with_flags
from tunnelkit_cli.terminal import prompter


@with_flags(without=LISTENER_SETTINGS)
async def trust(flags: Flags, gateway: Gateway, as_json: output.Json = False) -> int:
    """Record a gateway's host key, without logging in to it.

    With --host-key, only that key is recorded. Without it, a terminal asks first, and a script records the key
    that the gateway shows. A changed key is never replaced. Several gateways are each recorded in turn.

    \b
    Examples:
      tunnelkit trust jumpbox
      tunnelkit trust jumpbox --host-key SHA256:…
    """
    failures = output.Failures()
    for chain in plan_chains(flags.request(gateway).plan()):
        with failures.reported():
            await _trust(chain, as_json)
    return failures.code


async def _trust(chain: list[Hop], as_json: bool) -> None:
    from tunnelkit.ssh.dial import DialContext
    from tunnelkit.ssh.gateway import Gateway as SshGateway
    from tunnelkit.ssh.trust.judge import Basis

    on_prompt = prompter()
    *jumps, hop = chain
    policy = hop.settings.host_key_policy
    if policy not in ("strict", "accept-new"):
        policy = "ask" if on_prompt and not hop.config.batch_mode else "accept-new"
    unverified = policy == "accept-new" and not hop.pins
    hop = replace(hop, settings=hop.settings.model_copy(update={"host_key_policy": policy}))
    check = await SshGateway([*jumps, hop], DialContext(on_prompt)).record_key()
    assert check.shown is not None and check.verdict is not None
    found = check.lookup
    kind = check.shown.key.get_algorithm()
    fingerprint = check.shown.key.get_fingerprint()
    recorded = check.verdict.basis is Basis.RECORDED
    if as_json:
        output.print_json(
            {"host": found.name, "type": kind, "fingerprint": fingerprint, "file": found.file, "recorded": recorded}
        )
    else:
        print(f"{found.name} {kind} {fingerprint}: {'' if recorded else 'already '}{check.verdict}")
    if recorded and unverified:
        output.log.warning(
            "Nobody has compared that fingerprint with the host's own. Next time, give it with --host-key."
        )
