"""The ssh_config resolver cut off from this machine, for input that is generated."""

from unittest.mock import patch

from tunnelkit.errors import GatewayError, SettingsError
from tunnelkit.ssh.ssh_config import match_exec, network, system
from tunnelkit.ssh.ssh_config.resolver import resolve


@patch.multiple(system, read_included=lambda pattern, is_system: ())
@patch.multiple(match_exec, run=lambda command: False)
@patch.multiple(network, look_up=lambda name, family: name, local_addresses=list)
def resolve_text(host, data):
    """As `resolve`, for the content of one file and with no side effect.

    Include finds nothing, `Match exec` and `Match localnetwork` are false, and every name resolves to itself.
    """
    try:
        with patch.object(system, "read_main_files", lambda given: [system.ConfigFile("<text>", data)]):
            return resolve(host)
    except GatewayError as error:
        # With every name found, only `CanonicalizeFallbackLocal no` without a domain can fail, which is a bad setting.
        raise SettingsError(str(error)) from None


def spelt_forwards(config, kind):
    """The forwards of one kind, each as `ssh -G` lists it but in the spelling of -L."""

    def spelt(end, is_listener):
        if end.path:
            return f"[{end.path}]" if ":" in end.path else end.path
        if is_listener and not end.host:
            return str(end.port)
        return f"[{end.host}]:{end.port}" if not end.host or {":", "/"} & set(end.host) else str(end)

    specs = (spec for spec in config.forwards if spec.kind == kind)
    return tuple(spelt(spec.listen, True) + (f":{spelt(spec.target, False)}" if spec.target else "") for spec in specs)
