"""The forwards that ssh_config gives a gateway: its LocalForward, RemoteForward and DynamicForward lines."""

from dataclasses import replace

from tunnelkit.config.plan import Plan
from tunnelkit.model.addresses import EVERY_ADDRESS, Endpoint, ForwardKind, ForwardSpec, local_path, named
from tunnelkit.ssh.ssh_config import HostConfig
from tunnelkit.ssh.ssh_config.forwards import split_fields

_LOOPBACK = {"any": "localhost", "inet": "127.0.0.1", "inet6": "::1"}
_EVERYWHERE = {"any": EVERY_ADDRESS, "inet": "0.0.0.0", "inet6": "::"}


def forwards_of(plan: Plan, config: HostConfig) -> list[ForwardSpec]:
    """All of a tunnel's forwards. ssh_config's count only if the plan has none, or is that of an ssh command line."""
    if plan.as_ssh is None:
        return list(plan.forwards) or named([_on_ipv4(spec) for spec in _configured(config)])
    given = () if config.clear_all_forwardings else plan.forwards
    has_bind = "bind" in plan.origins
    return named([*given, *(_where_ssh_listens(spec, config, has_bind) for spec in _configured(config))])


def _configured(config: HostConfig) -> list[ForwardSpec]:
    return [
        *(_spec("local", text) for text in config.local_forwards),
        *(_spec("reverse", text) for text in config.remote_forwards),
        *(_spec("socks", text) for text in config.dynamic_forwards),
    ]


def _spec(kind: ForwardKind, text: str) -> ForwardSpec:
    """The resolver has checked the text, so the number of its fields says what each is."""
    fields = split_fields(text)
    target = None
    if len(fields) > 1 and "/" in fields[-1]:
        path = fields.pop()
        target = Endpoint(path=local_path(path) if kind == "reverse" else path)
    elif len(fields) > 2:
        target = Endpoint(fields[-2], int(fields[-1]))
        del fields[-2:]
    if "/" in fields[-1]:
        listen = Endpoint(path=fields[-1] if kind == "reverse" else local_path(fields[-1]))
    else:
        listen = Endpoint(fields[0] if len(fields) == 2 else "", int(fields[-1]))
    return ForwardSpec(kind, listen, target)


def _on_ipv4(spec: ForwardSpec) -> ForwardSpec:
    """`*` means what it means in a target as typed."""
    return _listening_on(spec, "0.0.0.0") if spec.listen.host == EVERY_ADDRESS else spec


def _where_ssh_listens(spec: ForwardSpec, config: HostConfig, has_bind: bool) -> ForwardSpec:
    host = spec.listen.host
    if spec.kind == "reverse" or spec.listen.path or (has_bind and not host):
        return spec
    if host == EVERY_ADDRESS or (config.gateway_ports and not host):
        return _listening_on(spec, _EVERYWHERE[config.address_family])
    return _listening_on(spec, _LOOPBACK[config.address_family]) if host in ("", "localhost") else spec


def _listening_on(spec: ForwardSpec, host: str) -> ForwardSpec:
    return replace(spec, listen=replace(spec.listen, host=host))
