"""Keeping secrets out of messages and out of child processes."""

import os
import re

SECRET_VARIABLES = frozenset(
    f"TUNNELKIT_{name}{suffix}" for name in ("KEY", "KEY_PASSPHRASE", "PASSWORD") for suffix in ("", "_FILE")
)

# Armour, or how a key starts once the armour is gone or the whole file is wrapped in base64.
# PRIVATE_KEY alone is no mark: it is what CI systems call the file that holds one.
_KEY_MARK = re.compile(
    r"PRIVATE[ +]KEY|PRIVATE.KEY--|-----\s?(BEGIN|END)|PuTTY-User-Key|b3BlbnNzaC1rZXk|LS0tLS1CRUdJT|77u/LS0t|UHVUVFkt"
    r"|^\W*(MI[IGH][A-Za-z0-9+/]{40}|M[CH][4c]CAQ)"
)
_MAX_SHOWN = 200


def public_environ() -> dict[str, str]:
    """The environment for a child process: ours, less the secret settings."""
    return {name: value for name, value in os.environ.items() if name not in SECRET_VARIABLES}


def is_key_text(value: str) -> bool:
    """Whether a value that could be a path is better taken for key material, however mangled."""
    if _KEY_MARK.search(value) or "\n" in value.strip() or len(value) > 1024:
        return True
    # A piece of a key is a long run of base64 with no separator that paths have.
    return bool(re.fullmatch(r"(?:[A-Za-z0-9+/=\s]|\\n){64,}", value)) and not os.path.exists(os.path.dirname(value))


def shown(value: object) -> str:
    """Quote what the user typed for a message, unless it may be a key typed in the wrong place."""
    try:
        text = str(value)
    except (ValueError, RecursionError):
        return "(too large to show)"
    if is_key_text(text):
        return "(not shown: it looks like a key)"
    text = re.sub(r"(?<=:)(?!//).+(?=@)", "***", text)  # user:password@host
    return repr(text if len(text) <= _MAX_SHOWN else text[:_MAX_SHOWN] + "…")


def printable(text: str, limit: int = 500) -> str:
    """Text from another machine, made safe for one line of a log or a terminal."""
    return "".join(char if char.isprintable() else " " for char in text[:limit]).strip()
