"""ssh_config's syntax for lists of algorithms, as in `Ciphers +aes128-cbc`."""

from collections.abc import Sequence

from tunnelkit.model.patterns import matches


def select_algorithms(spec: str | None, default: Sequence[str], available: Sequence[str]) -> list[str]:
    """Apply `spec` to `default`: `+` appends, `-` removes, `^` puts first, and a plain list replaces.

    Names may have wildcards. Those not in `available` are dropped, so the result may be empty.
    """
    if not spec:
        wanted = list(default)
    elif spec[0] == "+":
        wanted = [*default, *spec[1:].split(",")]
    elif spec[0] == "^":
        wanted = [*spec[1:].split(","), *default]
    elif spec[0] == "-":
        wanted = [name for name in default if not matches(name, spec[1:].split(","))]
    else:
        wanted = spec.split(",")
    return list(dict.fromkeys(name for pattern in wanted for name in available if matches(name, [pattern])))
