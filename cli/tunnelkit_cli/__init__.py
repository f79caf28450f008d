"""The `tunnelkit` command. It is not a Python API.

Each command is a function in a module of the same name, which takes its arguments, calls the library and prints. It
may be async. main.py loads only the module of the command in use. The other modules are shared:

arguments.py   the arguments that name a tunnel, which completion.py completes
catalogue.py   the list of commands, with what a Tab needs to know of each
parsing.py     reading a line without pydantic, for the commands that must start quickly
options.py     the flags of the settings, and the `Request` that they add up to
output.py      printing, the log and the report of errors; help.py lays out `--help`
terminal.py    questions for the person at the terminal
awaited.py     the part of `wait` that asks named tunnels, and ssh_arguments.py the part of `ssh` that reads its line
adapters.py    what `consul` and `fleet` share, and inputs.py the files that they read

A command imports at the top, with one exception: whatever loads asyncssh is imported where it is used. That takes a
quarter of a second, which `--help`, completion, `--detach` and every command that borrows a tunnel are spared.
`ls`, `status` and the commonest completions load neither pydantic nor asyncio, so main.py and what it imports must not.
"""

import gc

_YOUNG_OBJECTS = 100_000
"""Starting makes a great many objects that all live on. By default the collector would go over them again and again."""

gc.set_threshold(_YOUNG_OBJECTS, *gc.get_threshold()[1:])  # This is set here, before main.py's imports.
