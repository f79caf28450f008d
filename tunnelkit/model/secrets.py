"""Keeping secrets out of messages and out of child processes."""

import os
import re

SECRET_VARIABLES = frozenset(
    f"TUNNELKIT_{name}{suffix}"
    for name in ("KEY", "KEY_PASSPHRASE", "PASSWORD", "PROXY_PASSWORD")
    for suffix in ("", "_FILE")
)

# Armour, or how a key starts once the armour is gone or the whole file is wrapped in base64.
# PRIVATE_KEY alone is no mark: it is what CI systems call the file that holds one.
_KEY_MARK = re.compile(
    r"PRIVATE[ +]KEY|PRIVATE.KEY--|-----\s?(BEGIN|END)|PuTTY-User-Key|b3BlbnNzaC1rZXk|LS0tLS1CRUdJT|77u/LS0t|UHVUVFkt"
    r"|^\W*(MI[IGH][A-Za-z0-9+/]{40}|M[CH][4c]CAQ)"
)
# In 64 characters of random base64, half the letters are capitals, and a dozen of those come after a small letter.
_LEAST_CAPITALS = 0.25
_LEAST_HUMPS = 3
_LEAST_SEPARATORS = 3
_MAX_SHOWN = 200


def public_environ() -> dict[str, str]:
    """Return the environment for a child process: ours, without the secret settings."""
    return {name: value for name, value in os.environ.items() if name not in SECRET_VARIABLES}


def is_key_text(value: str) -> bool:
    """Return whether a value that could be a path is better taken for key material, however mangled."""
    if _KEY_MARK.search(value) or "\n" in value.strip() or len(value) > 1024:
        return True
    folder = os.path.dirname(value)
    return _is_random_base64(value) and not os.path.exists(value if folder == "/" else folder)


def _is_random_base64(value: str) -> bool:
    """Return whether text looks like a piece of a key. A long path has the same characters, but is made of words."""
    if not re.fullmatch(r"(?:[A-Za-z0-9+/=\s]|\\n){64,}", value):
        return False
    if len(re.findall(r"[/ ]", value)) < _LEAST_SEPARATORS:
        return True
    capitals = sum(map(str.isupper, value))
    letters = sum(map(str.isalpha, value))
    humps = len(re.findall(r"[a-z][0-9+]*[A-Z]", value))
    return capitals >= letters * _LEAST_CAPITALS and humps >= _LEAST_HUMPS


def shown(value: object) -> str:
    """Quote what the user typed for a message, unless it may be a key typed in the wrong place."""
    try:
        text = str(value[0] if isinstance(value, list | tuple) and len(value) == 1 else value)
    except (ValueError, RecursionError):
        return "(too large to show)"
    if is_key_text(text):
        return "(not shown: it looks like a key)"
    text = masked_address(text)
    return repr(text if len(text) <= _MAX_SHOWN else text[:_MAX_SHOWN] + "…")


def masked_user(user: str) -> str:
    """Hide what follows a colon in a user name. Some gateways take `name:target`, but it may also be a password."""
    return re.sub(r":.+", ":***", user)


def masked_address(text: str) -> str:
    """Return `user:password@host` with what may be a password hidden."""
    return re.sub(r"(:(?!//)|%3[Aa]).+(?=@)", r"\1***", text)


def printable(text: str, limit: int = 500) -> str:
    """Return text from another machine, made safe for one line of a log or a terminal."""
    return "".join(char if char.isprintable() else " " for char in text[:limit]).strip()
