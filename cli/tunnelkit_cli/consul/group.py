"""The options of `tunnelkit consul` itself, which all of its subcommands share."""

from typing import Annotated, Any, NamedTuple

import typer

from tunnelkit.errors import SettingsError
from tunnelkit_cli.adapter_group import AdapterGroup
from tunnelkit_cli.adapters import Timeout
from tunnelkit_cli.help import App
from tunnelkit_cli.options import LISTENER_SETTINGS, Flags, with_flags

group = App(cls=AdapterGroup)


class ConsulOptions(NamedTuple):
    """What a subcommand finds in its context: the tunnel's flags and gateway, and the arguments for `Consul`."""

    flags: Flags
    gateway: str | None
    arguments: dict[str, Any]


@group.callback()
@with_flags(without=(*LISTENER_SETTINGS, "forward_agent", "forward_agent_keys"))
def consul(
    flags: Flags,
    context: typer.Context,
    via: Annotated[str | None, typer.Option(metavar="GATEWAY", help="The gateway (TUNNELKIT_GATEWAY).")] = None,
    addr: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Consul, as the gateway sees it (CONSUL_HTTP_ADDR, 127.0.0.1:8500)."),
    ] = None,
    token_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Holds the ACL token; or set CONSUL_HTTP_TOKEN.")
    ] = None,
    datacenter: Annotated[str | None, typer.Option(metavar="NAME", help="If not the agent's own.")] = None,
    ca_file: Annotated[str | None, typer.Option(metavar="FILE", help="Consul's CA (CONSUL_CACERT).")] = None,
    cert_file: Annotated[
        str | None,
        typer.Option("--cert-file", "--client-cert", metavar="FILE", help="A client certificate (CONSUL_CLIENT_CERT)."),
    ] = None,
    key_file: Annotated[
        str | None, typer.Option("--key-file", "--client-key", metavar="FILE", help="Its key (CONSUL_CLIENT_KEY).")
    ] = None,
    tls_server_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="The name in Consul's certificate (CONSUL_TLS_SERVER_NAME).")
    ] = None,
    timeout: Timeout = "60s",
    token: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Read and change Consul through a gateway.

    These options may also follow the subcommand.

    \b
    Examples:
      tunnelkit consul --via jumpbox --addr consul:8500 kv ls nginx
      tunnelkit consul --via jumpbox kv sync nginx/0 ./nginx --dry-run
      tunnelkit consul --via jumpbox config apply ./entries
      tunnelkit consul --via jumpbox instances web
    """
    # The hidden --token exists only to be refused, with a better message than that for an unknown option.
    if token is not None:
        raise SettingsError("Others can see arguments, so give the token in CONSUL_HTTP_TOKEN or with --token-file.")
    arguments = {
        "address": addr,
        "token_file": token_file,
        "datacenter": datacenter,
        "ca_file": ca_file,
        "cert_file": cert_file,
        "key_file": key_file,
        "server_name": tls_server_name,
        "timeout": timeout,
    }
    context.obj = ConsulOptions(flags, via, arguments)
