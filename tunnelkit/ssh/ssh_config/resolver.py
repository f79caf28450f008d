"""Resolving a host: the command line and the ssh_config files are read in ssh's order, to give a `HostConfig`."""

from collections.abc import Sequence

from tunnelkit.errors import GatewayError, SettingsError
from tunnelkit.ssh.ssh_config import canonicalisation, system
from tunnelkit.ssh.ssh_config.host_config import HostConfig, build
from tunnelkit.ssh.ssh_config.host_options import HostOptions, check_name
from tunnelkit.ssh.ssh_config.reader import ConfigReader, read_flag
from tunnelkit.ssh.ssh_config.syntax import Invalid


def resolve(
    host: str,
    *,
    file: str | None = None,
    options: Sequence[str] = (),
    user: str | None = None,
    port: int | None = None,
    jump: str | None = None,
    command: str | None = None,
    may_be_offline: bool = False,
) -> HostConfig:
    """Return the settings for `host`. Blocks: it reads files, runs `Match exec` commands and may look up names.

    `file`, `options`, `user`, `port` and `jump` are ssh's -F, -o, -l, -p and -J; the last three beat everything.
    `command` is what `Match command` and `Match sessiontype` see: None is no session, as under -N, and an empty
    string is a shell.

    Raises SettingsError, naming the file and line. Raises GatewayError if a name that must be canonicalised is not
    found, unless `may_be_offline` is true. The result is then for the name as given, and must not be dialled.
    """
    try:
        check_name(host, "spaces, control characters or a leading `-`", host.startswith("-") or " " in host)
    except Invalid as error:
        raise SettingsError(f"The host {error}") from None
    gathered = HostOptions(host)

    # The command line beats the files by being read first.
    gathered.add("User", user, "-l")
    if port is not None:
        read_flag(gathered, "-p", f"Port {port}")
    if jump:
        read_flag(gathered, "-J", f"ProxyJump {jump}")
        gathered.add("ProxyCommand", "", "-J")  # This shuts out the files' one, so `-J none` is a direct connection.
    for option in options:
        read_flag(gathered, "-o", option)

    files = system.read_main_files(file)
    wants_final_pass = ConfigReader(gathered, command).read(files)
    try:
        gathered.final_host = canonicalisation.final_host(gathered)
    except GatewayError:
        if not may_be_offline:
            raise
        gathered.final_host = gathered.host()
    if wants_final_pass or gathered["CanonicalizeHostname"] != "no":
        ConfigReader(gathered, command).read(files)
    return build(gathered)
