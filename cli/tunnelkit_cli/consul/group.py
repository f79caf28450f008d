"""`tunnelkit consul`, and its `services` and `instances`."""

import logging
from dataclasses import asdict
from typing import Annotated

import typer

from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.secrets import printable
from tunnelkit_cli import output
from tunnelkit_cli.adapters import OptionsAnywhere, Timeout
from tunnelkit_cli.consul import config, kv
from tunnelkit_cli.consul.client import ConsulOptions, with_consul
from tunnelkit_cli.help import App
from tunnelkit_cli.options import LISTENER_SETTINGS, Flags, with_flags

log = logging.getLogger("tunnelkit.cli")

app = App()
group = App(cls=OptionsAnywhere)
app.add_typer(group, name="consul")
group.add_typer(kv.app, name="kv")
group.add_typer(config.app, name="config")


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


@group.command()
def services(context: typer.Context, as_json: output.Json = False) -> None:
    """List the services in the catalog, with their tags."""
    found = with_consul(context, lambda consul: consul.services())
    if as_json:
        output.print_json(found)
    elif found:
        print(output.table([("SERVICE", "TAGS"), *((name, ",".join(tags)) for name, tags in found.items())]))
    else:
        log.warning("The catalog has no service that this token may see.")


@group.command()
def instances(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The service.")],
    tag: Annotated[list[str] | None, typer.Option(metavar="TAG", help="Only those with this tag.")] = None,
    as_json: output.Json = False,
) -> None:
    """List the healthy instances of a service."""
    found = with_consul(context, lambda consul: consul.instances(name, tags=tag or ()))
    if as_json:
        output.print_json([asdict(each) for each in found])
    elif found:
        rows = [(Endpoint(each.address, each.port), each.node, each.id, ",".join(each.tags)) for each in found]
        print(output.table([("ADDRESS", "NODE", "ID", "TAGS"), *rows]))
    else:
        log.warning("%s has no healthy instance that this token may see.", printable(name))
