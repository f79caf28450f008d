"""A tunnel's forwards, made from those of its plan and the LocalForward, RemoteForward and DynamicForward lines."""

from dataclasses import replace

from tunnelkit.config.plan import Plan
from tunnelkit.model.addresses import EVERY_ADDRESS, Endpoint, ForwardSpec, local_path, named
from tunnelkit.ssh.ssh_config.host_config import HostConfig

_LOOPBACK = {"any": "localhost", "inet": "127.0.0.1", "inet6": "::1"}
_EVERYWHERE = {"any": EVERY_ADDRESS, "inet": "0.0.0.0", "inet6": "::"}


def forwards_of(plan: Plan, config: HostConfig) -> list[ForwardSpec]:
    """Return all of a tunnel's forwards, each with a name.

    The forwards in ssh_config count only if the plan has none of its own, or was made from an ssh command line.
    """
    if plan.as_ssh is None and plan.forwards:
        return list(plan.forwards)
    given = () if config.clear_all_forwardings else plan.forwards
    return named([*given, *(_placed(spec, plan, config) for spec in config.forwards)])


def _placed(spec: ForwardSpec, plan: Plan, config: HostConfig) -> ForwardSpec:
    """Return a forward of ssh_config with the address that it listens on, and an absolute path for a local socket."""
    if spec.kind == "reverse" and isinstance(spec.target, Endpoint) and spec.target.path:
        spec = replace(spec, target=Endpoint(path=local_path(spec.target.path)))
    if spec.kind != "reverse" and spec.listen.path:
        return replace(spec, listen=Endpoint(path=local_path(spec.listen.path)))
    return replace(spec, listen=replace(spec.listen, host=_listen_host(spec, plan, config)))


def _listen_host(spec: ForwardSpec, plan: Plan, config: HostConfig) -> str:
    """Return the host to listen on. An ssh command line follows ssh's rules; elsewhere `*` is as in a typed target."""
    host = spec.listen.host
    if plan.as_ssh is None:
        return "0.0.0.0" if host == EVERY_ADDRESS else host
    if spec.kind == "reverse" or ("bind" in plan.origins and not host):
        return host
    if host == EVERY_ADDRESS or (config.gateway_ports and not host):
        return _EVERYWHERE[config.address_family]
    return _LOOPBACK[config.address_family] if host in ("", "localhost") else host
