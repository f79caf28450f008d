"""Reading a command line without pydantic, where no value on it needs converting.

Typer loads pydantic to convert the value of every parameter, even that of a `--help` that was not given. This takes
longer than all the rest of `tunnelkit ls`, of `tunnelkit status` or of a Tab. The classes here leave the words to
Typer's parser, and skip only conversions that would change nothing.
"""

from typing import Any

from tunnelkit_cli.help import Command, Group


class Root(Group):
    """The group of all commands. On a line that gives none of the group's own options, they keep their defaults."""

    _hides_options = False

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        self._hides_options = not (args and args[0].startswith("-"))  # These options can only precede the command.
        try:
            return super().parse_args(ctx, args)
        finally:
            self._hides_options = False

    def get_params(self, ctx: Any) -> list[Any]:
        return [] if self._hides_options else super().get_params(ctx)


class TakesText(Command):
    """A command whose parameters are all text or switches, with no callback, and so need no converting.

    The values are taken as Typer's parser gives them. A line that asks for help or has a mistake goes the usual way,
    so that Typer reports it.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, extra, _ = self.make_parser(ctx).parse_args([*args])
        is_incomplete = any(each.required and not given.get(each.name) for each in self.params)
        if (extra or is_incomplete or "help" in given) and not ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        for parameter in self.params:
            ctx.params[parameter.name], source = parameter.consume_value(ctx, given)
            ctx.set_parameter_source(parameter.name, source)
        return extra
