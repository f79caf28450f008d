"""Naming a background tunnel that was given no name.

The name is derived from the tunnel's plan, and the ports that the tunnel remembers between starts are stored under it.
The digest from `destination_of` is stored with them. Both are therefore file formats: the same plan must give the same
name and the same digest in every release.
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
    """Return a name made from the gateway, forwards and settings that the user gave, such as `jumpbox-1f0c9a2e`.

    Settings left at their defaults do not go into the name, so adding a setting to tunnelkit changes no name. Secrets
    do not go into it either, because it becomes a file name.
    """
    given = {name: revealed(getattr(plan.settings, name)) for name in plan.origins if not SETTINGS[name].secret}
    keys = [key.get_secret_value() for key in plan.settings.key or ()]
    key_paths = [key for key in keys if not is_inline_key(key)]
    as_ssh = [{"command": plan.as_ssh.command}] if plan.as_ssh else []
    typed = [plan.gateway, [*map(forward_to_json, plan.forwards)], given, key_paths, *as_ssh]
    host = re.sub(r"[^a-z0-9]+", "-", parse_gateway(plan.gateways[0]).host.lower())[:_HOST_LENGTH].strip("-")
    return f"{host or 'tunnel'}-{digest(typed)[:_DIGEST_LENGTH]}"


def destination_of(plan: Plan) -> str:
    """Return a digest of where a plan leads, given ssh_config and Consul's variables. `plan.resolved` must be set."""
    return digest([plan.resolved, plan.consul_place if plan.follows_consul else {}])


def derived_identities(plan: Plan) -> list[Identity]:
    """Return the identities that an unnamed plan may run under, in order of preference. `plan.resolved` must be set.

    The plain derived name belongs to the destination that it first led to. If the same command line later leads
    elsewhere, say because ssh_config has changed, the name gets a suffix and so remembers separate ports. While neither
    name has a recorded destination, both are candidates.
    """
    destination = destination_of(plan)
    plain = Identity(derived_name(plan))
    suffixed = Identity(f"{plain.name}-{destination[:_SUFFIX_LENGTH]}")
    taken_by = StateFiles(plain).read().destination
    if taken_by == destination:
        return [plain]
    return [suffixed] if taken_by or StateFiles(suffixed).read().destination else [plain, suffixed]
