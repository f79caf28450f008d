"""Naming a background tunnel that was given no name.

Remembered ports are found by these names, and `destination_of` is kept in records, so both are stored formats: the
same plan must give the same result in every release.
"""

import re

from tunnelkit.config.plan import Plan, forward_to_json
from tunnelkit.config.setting import revealed
from tunnelkit.config.settings import SETTINGS
from tunnelkit.config.values import is_inline_key
from tunnelkit.engine.destination import digest
from tunnelkit.model.addresses import parse_gateway
from tunnelkit.named.state import Identity, StateFiles

_HOST_LENGTH = 24
_DIGEST_LENGTH = 8
_SUFFIX_LENGTH = 8


def derived_name(plan: Plan) -> str:
    """Return a name made from what was typed, such as `jumpbox-1f0c9a2e`.

    Only settings that were given go into it, so a new setting changes no name. It becomes a file name, so no secret
    goes into it.
    """
    given = {name: revealed(getattr(plan.settings, name)) for name in plan.origins if not SETTINGS[name].secret}
    keys = [key.get_secret_value() for key in plan.settings.key or ()]
    key_paths = [key for key in keys if not is_inline_key(key)]
    as_ssh = [{"command": plan.as_ssh.command}] if plan.as_ssh else []
    typed = [plan.gateway, [*map(forward_to_json, plan.forwards)], given, key_paths, *as_ssh]
    host = re.sub(r"[^a-z0-9]+", "-", parse_gateway(plan.gateways[0]).host.lower())[:_HOST_LENGTH].strip("-")
    return f"{host or 'tunnel'}-{digest(typed)[:_DIGEST_LENGTH]}"


def destination_of(plan: Plan) -> str:
    """Return a digest of where a resolved plan leads, which takes in ssh_config and Consul's variables."""
    return digest([plan.resolved, plan.consul_place if plan.follows_consul else {}])


def derived_identities(plan: Plan) -> list[Identity]:
    """Return the identities that a resolved plan may run under, of which it takes the first that it can have.

    The plain derived name belongs to the destination that it first led to. The same words with another destination
    get a suffix, and so ports of their own. While the plain name has no destination yet, both are candidates.
    """
    destination = destination_of(plan)
    plain = Identity(derived_name(plan))
    suffixed = Identity(f"{plain.name}-{destination[:_SUFFIX_LENGTH]}")
    taken_by = StateFiles(plain).read().destination
    if taken_by == destination:
        return [plain]
    return [suffixed] if taken_by or StateFiles(suffixed).read().destination else [plain, suffixed]
