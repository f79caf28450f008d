"""Warnings about keys that a sync is about to write, and that were probably not meant."""

import logging
from urllib.parse import unquote

from tunnelkit.consul.exclusions import Exclusions

log = logging.getLogger("tunnelkit.consul")

_SHOWN_KEYS = 5
"""A warning names this many keys, and counts the rest."""

_SECRETS = ".env .env.* .envrc .netrc .ssh/ id_rsa id_ecdsa id_ed25519 *.tfstate *.tfstate.* .terraform/"
_LEFTOVERS = r"*.swp *.swo .*.sw? *~ \#*# .#* *.bak *.orig *.rej .DS_Store Thumbs.db .idea/ .vscode/ .hg/ .svn/"
_STRAYS = Exclusions(f"{_SECRETS} {_LEFTOVERS} !.env.example !.env.sample".split())


def warn_of(prefix: str, keys: list[str]) -> None:
    _warn(
        [key for key in keys if _STRAYS.covers(key.removeprefix(prefix))],
        "Such a name suggests secrets or an editor's leftovers. Leave it out with --exclude (exclude= in Python).",
    )
    _warn(
        [key for key in keys if key != key.strip() or ".." in unquote(key).split("/")],
        "Newer versions of Consul refuse to look up a key with a space at either end, or an encoded '..'.",
    )


def _warn(keys: list[str], doubt: str) -> None:
    if keys:
        more = f" and {len(keys) - _SHOWN_KEYS} more" if len(keys) > _SHOWN_KEYS else ""
        log.warning("This sync writes %s%s. %s", ", ".join(map(repr, keys[:_SHOWN_KEYS])), more, doubt)
