"""Lists what a program can be written against, one fact a line.

`python -m tests.released.surface` prints it. At a release, that output replaces surface.txt.
"""

import dataclasses
import importlib
import inspect

import typer

import tunnelkit
from tunnelkit_cli.main import build

MODULES = [
    "tunnelkit",
    "tunnelkit.testing",
    "tunnelkit.http",
    "tunnelkit.consul",
    "tunnelkit.fleet",
    "tunnelkit.sshtunnel",
]
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__getitem__", "__contains__", "__aiter__", "__bool__"}
NOT_CONSTRUCTED = {"Tunnel", "BlockingTunnel", "Forward", "BlockingForward", "Stream", "RemoteStream"}


def signature(name, function):
    """A parameter is a fact of its own, so that adding one with a default breaks nothing."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{'async ' * inspect.iscoroutinefunction(function)}{name}({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.kind == parameter.VAR_KEYWORD:
            yield f"{name} takes **"
        elif parameter.kind == parameter.VAR_POSITIONAL:
            yield f"{name} takes * from {position}"
        else:
            place = "" if parameter.kind == parameter.KEYWORD_ONLY else f" at {position}"
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name} takes {parameter.name}{default}{place}"


def members(name, kind):
    for base in kind.__mro__[1:-1]:
        if base.__name__ in tunnelkit.__all__ or base.__name__ in ("Exception", "ByteStream", "AsyncBaseTransport"):
            yield f"{name} is {base.__name__}"
    if hasattr(kind, "exit_code"):
        yield f"{name} exits with {kind.exit_code}"
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind) if not field.name.startswith("_"))
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tunnelkit")]
    fields = getattr(kind, "__dataclass_fields__", ())
    for member in {member for base in ours for member in vars(base)}:
        value = getattr(kind, member, None)
        if member == "__init__" and not any(field.startswith("_") for field in fields):
            if kind.__name__ not in NOT_CONSTRUCTED:
                yield from signature(name, value)
        elif member in PROTOCOLS:
            yield f"{name}.{member}"
        elif not member.startswith("_"):
            yield from signature(f"{name}.{member}", value) if inspect.isroutine(value) else [f"{name}.{member}"]


def library():
    for module in map(importlib.import_module, MODULES):
        for member in module.__all__:
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            yield name
            if inspect.isclass(value):
                yield from members(name, value)
            elif inspect.isfunction(value):
                yield from signature(name, value)


def commands(command, words="tunnelkit"):
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for count in range(sum(argument.required for argument in arguments), len(arguments) + 1):
        yield f"$ {words}" + " ARGUMENT" * count
    for position, argument in enumerate(arguments):
        yield f"$ {words} takes {'arguments from' if argument.nargs == -1 else 'an argument at'} {position}"
    for option in (parameter for parameter in command.params if parameter not in arguments):
        value = "" if option.is_flag or option.count else " VALUE..." if option.multiple else " VALUE"
        yield f"$ {words} {'|'.join([*option.opts, *option.secondary_opts])}{value}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{words} {name}")


def facts():
    return sorted({*library(), *commands(typer.main.get_command(build()))})


if __name__ == "__main__":
    print("\n".join(facts()))
