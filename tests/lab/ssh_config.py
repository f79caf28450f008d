"""The ssh_config resolver cut off from this machine, for input that is generated."""

from unittest.mock import patch

from tunnelkit.errors import GatewayError, SettingsError
from tunnelkit.ssh.ssh_config import network, system
from tunnelkit.ssh.ssh_config.host_config import build
from tunnelkit.ssh.ssh_config.reader import Reader


@patch.multiple(system, read_included=lambda pattern, is_system: (), run=lambda command: False)
@patch.multiple(network, look_up=lambda name, family: name, addresses_by_interface=dict)
def resolve_text(host, data):
    """As `resolve`, for the content of one file and with no side effect.

    Include finds nothing, `Match exec` and `Match localnetwork` are false, and every name resolves to itself.
    """
    reader = Reader(host)
    try:
        reader.read_files([system.ConfigFile("<text>", data)])
    except GatewayError as error:
        # With every name found, only `CanonicalizeFallbackLocal no` without a domain can fail, which is a bad setting.
        raise SettingsError(str(error)) from None
    return build(reader.options)
