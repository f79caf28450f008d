"""`tunnelkit add`, `remove` and `reload`: changing a tunnel as it runs."""

import logging
from dataclasses import replace
from typing import Annotated

import typer

from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.addresses import ForwardKind, parse_forward
from tunnelkit.model.status import Reloaded, Status
from tunnelkit_cli import hints, output
from tunnelkit_cli.help import App
from tunnelkit_cli.manage import Name, complete_name
from tunnelkit_cli.options import File, Local, Targets

log = logging.getLogger("tunnelkit.cli")
app = App()

_NEEDS_RESTART = 1


@app.command()
def add(
    name: Name,
    targets: Targets = None,
    local: Local = None,
    reverse: Annotated[
        list[str] | None, typer.Option("-R", "--reverse", metavar="[ADDR:]PORT:HOST:PORT", help="A reverse forward.")
    ] = None,
    socks: Annotated[
        list[str] | None, typer.Option("-D", "--socks", metavar="[ADDR:]PORT", help="A SOCKS and HTTP proxy.")
    ] = None,
    as_json: output.Json = False,
) -> None:
    """Add forwards to a running tunnel.

    If one cannot be added, none is. They last until the tunnel is reloaded or ends.

    \b
    Examples:
      tunnelkit add staging redis:6379
      tunnelkit add staging -D 1080 -R 8080:localhost:3000
    """
    from tunnelkit.runtime import loops
    from tunnelkit.service import changing

    typed: dict[ForwardKind, list[str]] = {
        "local": [*(targets or ()), *(local or ())],
        "reverse": reverse or [],
        "socks": socks or [],
    }
    specs = [parse_forward(text, kind) for kind, texts in typed.items() for text in texts]
    if not specs:
        raise SettingsError("Say what to add, as in: tunnelkit add staging redis:6379")
    added, status = loops.run(changing.add(name.removeprefix("@"), specs))
    output.print_ready(status if as_json else replace(status, forwards=added), as_json)


@app.command()
def remove(
    name: Name,
    forwards: Annotated[list[str], typer.Argument(metavar="FORWARD", help="As `tunnelkit status` names it.")],
    as_json: output.Json = False,
) -> None:
    """Remove forwards from a running tunnel.

    Their open connections are ended. Those of other forwards are untouched.
    """
    from tunnelkit.runtime import loops
    from tunnelkit.service import changing

    output.configure(level=logging.INFO)
    status = loops.run(changing.remove(name.removeprefix("@"), forwards))
    log.info("Removed %s from %s.", ", ".join(dict.fromkeys(forwards)), status.name)
    if as_json:
        output.print_json(status.to_json())


@app.command()
def reload(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME", autocompletion=complete_name, help="Default: all that run from the file."),
    ] = None,
    file: File = None,
    as_json: output.Json = False,
) -> int:
    """Bring running tunnels in line with tunnelkit.toml.

    Forwards that did not change keep their ports and connections. A changed gateway or login gets a new link behind
    the same ports. If anything fails, the tunnel stays as it was.
    """
    from tunnelkit.runtime import loops
    from tunnelkit.service import changing
    from tunnelkit_cli.terminal import prompter

    wanted = [name.removeprefix("@") for name in names or ()]
    code = 0
    for name, plan in loops.run(changing.plans_to_reload(wanted, file)).items():
        try:
            done, status = loops.run(changing.reload(name, plan, prompter()))
        except TunnelError as error:
            output.report(error, f"{hints.with_holder(error)}\nThe tunnel {name} is unchanged.")
            code = code or error.exit_code
            continue
        if as_json:
            output.print_json(status.to_json() | {"changes": done})
        else:
            print("\n".join(f"{name}: {line}" for line in _account(done, status)), flush=True)
        if done["needs_restart"]:
            settings = ", ".join(done["needs_restart"])
            log.warning("%s cannot change %s as it runs. Close it, and start it again.", name, settings)
            code = code or _NEEDS_RESTART
    return code


def _account(done: Reloaded, status: Status) -> list[str]:
    ways = {each.name: f"{each.name}, {each.listen} -> {each.target or 'SOCKS'}" for each in status.forwards}
    lines = [f"new link through {status.gateway}"] if done["new_link"] else []
    lines += [f"applied {', '.join(done['settings'])}"] if done["settings"] else []
    lines += [f"added {ways.get(name, name)}" for name in done["added"]]
    lines += [f"changed {ways.get(name, name)}" for name in done["changed"]]
    lines += [f"removed {name}" for name in done["removed"]]
    if not lines:
        return ["nothing changed"]
    return lines + ([f"kept {', '.join(done['kept'])}"] if done["kept"] else [])
