"""The one tunnel of a process that is configured by its environment alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from tunnelkit.config import values
from tunnelkit.config.addresses import Endpoint, ForwardSpec
from tunnelkit.config.environment import variable
from tunnelkit.config.request import Request, make_request
from tunnelkit.errors import SettingsError


def sidecar_request(arguments: Mapping[str, object], origin: Callable[[str], str]) -> Request:
    gateway, targets = variable("gateway"), variable("targets")
    if gateway is None:
        raise SettingsError(
            "There is no tunnelkit.toml here, and TUNNELKIT_GATEWAY is not set. "
            "Name a file with -f, or set TUNNELKIT_GATEWAY and TUNNELKIT_TARGETS."
        )
    try:
        texts = values.several(values.text)(targets or [])
    except ValueError as problem:
        raise SettingsError(f"Bad value for TUNNELKIT_TARGETS: {problem}.") from None
    request = make_request(gateway, texts, arguments, origin=origin)

    # Nobody can read a random port here, so one that was not typed is the target's own.
    specs = [
        _on_own_port(spec) if spec.kind == "local" and not spec.listen_given else spec for spec in request.forwards
    ]
    taken: dict[Endpoint, ForwardSpec] = {}
    for spec in specs:
        place = replace(spec.listen, host=spec.listen.host or request.settings.bind)
        if spec.kind != "reverse" and place.port and (other := taken.setdefault(place, spec)) is not spec:
            raise SettingsError(
                f"TUNNELKIT_TARGETS: {other.name} and {spec.name} would both listen on port {place.port}. "
                f"Give one another port, as in {place.port % 50000 + 10000}:{spec.target or other.target}."
            )
    return replace(request, forwards=tuple(specs))


def _on_own_port(spec: ForwardSpec) -> ForwardSpec:
    assert spec.target is not None
    if spec.target.path:
        raise SettingsError(
            f"TUNNELKIT_TARGETS: the socket {spec.target} has no port to listen on. Give one: 9000:{spec.target}."
        )
    return replace(spec, listen=Endpoint(port=spec.target.port))
