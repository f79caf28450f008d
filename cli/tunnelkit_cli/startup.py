"""What makes the command start sooner. Without any of it, it works the same."""

import gc
from typing import Any

import typer.core

_TEXT = (str, list[str])


class _AsTyped:
    """Takes the place of typer's validator for a value that is already what it should be."""

    def coerce(self, value: Any, param: Any, ctx: object) -> Any:
        if param.multiple or param.nargs == -1:
            return list(value) if value else ()
        return value


def hasten() -> None:
    # Starting makes a great many objects that all live on, and the collector would go over them again and again.
    gc.set_threshold(100_000, *gc.get_threshold()[1:])

    # typer loads pydantic to check each value, which takes longer than the SSH handshake. Nearly all of ours are
    # text for our own parsers, or switches. tests/cli/test_opening.py notices if this stops working.
    parameter: Any = getattr(typer.core, "_TyperParameter", None)
    validator = getattr(parameter, "get_runtime_param", None)
    if validator is not None:

        def get_runtime_param(self: Any) -> Any:
            is_text = getattr(getattr(self, "type_descriptor", None), "annotation", None) in _TEXT
            return (
                _AsTyped()
                if is_text or getattr(self, "is_flag", False) or getattr(self, "count", False)
                else validator(self)
            )

        parameter.get_runtime_param = get_runtime_param
