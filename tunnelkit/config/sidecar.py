"""The one tunnel of a process that is configured by its environment alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import combinations

from tunnelkit.config import values
from tunnelkit.config.environment import variable
from tunnelkit.config.plan import Plan
from tunnelkit.config.sources import make_plan
from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import Endpoint, ForwardSpec, parse_forward, parse_gateways


def sidecar_plan(arguments: Mapping[str, object], origin: Callable[[str], str], health: Endpoint | None = None) -> Plan:
    """Return the plan of TUNNELKIT_GATEWAY and TUNNELKIT_TARGETS, with `arguments` and `origin` as for `make_plan`.

    Raises SettingsError, also if a forward would listen where another does, or where `health` is served.
    """
    gateway = variable("gateway")
    if gateway is None:
        raise SettingsError(
            "There is no tunnelkit.toml here, and TUNNELKIT_GATEWAY is not set. "
            "Name a file with -f, or set TUNNELKIT_GATEWAY and TUNNELKIT_TARGETS."
        )
    parse_gateways(gateway, "TUNNELKIT_GATEWAY")
    plan = make_plan(gateway, targets_of_environment(), arguments, origin=origin)
    if not plan.forwards:  # That is most likely an empty CI variable, and "ready" would then mean nothing.
        raise SettingsError("TUNNELKIT_TARGETS is not set. Say what to reach, as in consul:8500,db:5432.")

    # Nobody can read a random port here, so one that was not typed is the target's own.
    specs = [_on_own_port(spec) if spec.kind == "local" and not spec.listen_given else spec for spec in plan.forwards]
    places = [
        (spec, replace(spec.listen, host=spec.listen.host or plan.settings.bind))
        for spec in specs
        if spec.kind != "reverse"
    ]
    for (first, here), (second, there) in combinations(places, 2):
        if _overlap(here, there):
            raise _clash(first.name, second)
    for spec, place in places:
        if health is not None and _overlap(place, health):
            raise _clash("the health server (TUNNELKIT_HEALTH)", spec)
    return replace(plan, forwards=tuple(specs))


def targets_of_environment() -> tuple[str, ...]:
    """Return the targets in TUNNELKIT_TARGETS, checked. Raises SettingsError."""
    whole = variable("targets")
    try:
        if whole is not None and "PRIVATE KEY" in whole:  # Once split, its pieces would not look like a key.
            raise ValueError("it holds a key, which belongs in TUNNELKIT_KEY")
        texts = values.several(values.text)(whole or [])
        for text in texts:
            parse_forward(text)
    except (ValueError, SettingsError) as problem:
        raise SettingsError(f"In TUNNELKIT_TARGETS: {str(problem).rstrip('.')}.") from None
    return texts


def _on_own_port(spec: ForwardSpec) -> ForwardSpec:
    assert spec.target is not None
    if not isinstance(spec.target, Endpoint) or spec.target.path:
        raise SettingsError(
            f"In TUNNELKIT_TARGETS: {spec.target} has no port to listen on. Give one: 9000:{spec.target}."
        )
    return replace(spec, listen=Endpoint(port=spec.target.port))


def _overlap(one: Endpoint, other: Endpoint) -> bool:
    if one.path or other.path:
        return one.path == other.path
    hosts = {"127.0.0.1" if place.host in ("", "localhost") else place.host for place in (one, other)}
    one_family = len({":" in host for host in hosts}) == 1
    return one.port == other.port != 0 and one_family and (len(hosts) == 1 or bool(hosts & {"0.0.0.0", "::"}))


def _clash(holder: str, spec: ForwardSpec) -> SettingsError:
    place = spec.listen.path or f"port {spec.listen.port}"
    example = f"{spec.listen.port % 50000 + 10000}{f':{spec.target}' if spec.target else ''}"
    return SettingsError(
        f"Both {holder} and {spec.name} would listen on {place}. Give {spec.name} another port, as in {example}."
    )
