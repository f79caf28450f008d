"""The ssh_config resolver cut off from this machine, for input that is generated."""

from tunnelkit.errors import GatewayError, SettingsError
from tunnelkit.ssh.ssh_config.host_config import build
from tunnelkit.ssh.ssh_config.reader import Machine, Reader, Source


def resolve_text(host, data):
    """As `resolve`, for the content of one file and with no side effect.

    Include finds nothing, `Match exec` and `Match localnetwork` are false, and every name resolves to itself.
    """
    machine = Machine(
        include=lambda pattern: (), run=lambda command: False, look_up=lambda name, family: name, local_addresses=list
    )
    reader = Reader(host, machine)
    try:
        reader.read_files([Source("<text>", data)])
    except GatewayError as error:
        # With every name found, only `CanonicalizeFallbackLocal no` without a domain can fail, which is a bad setting.
        raise SettingsError(str(error)) from None
    return build(reader.options)
