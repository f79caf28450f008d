"""`tunnelkit reload`."""

from tunnelkit.config.file import read_file
from tunnelkit.config.project import find_file, real_path
from tunnelkit.config.settings import SETTINGS
from tunnelkit.errors import TunnelError, UndeliveredError
from tunnelkit.model.status import Reloaded, Status
from tunnelkit.named import changes, registry
from tunnelkit.named.identity import as_typed
from tunnelkit.named.state import Identity, is_running, of_project
from tunnelkit_cli import output
from tunnelkit_cli.arguments import Names
from tunnelkit_cli.options import Flags, with_flags
from tunnelkit_cli.terminal import prompter


@with_flags(without=SETTINGS)
async def reload(flags: Flags, names: Names = None, as_json: output.Json = False) -> int:
    """Bring running tunnels in line with tunnelkit.toml.

    With no name, it takes all of this project's. Forwards that did not change keep their ports and connections. A
    changed gateway or login gets a new link behind the same ports. If anything fails, the tunnel stays as it was.
    """
    file = flags.file
    identities = [registry.find(name, file) for name in names] if names else _running_entries(file)
    plans = {identity: await changes.plan_to_reload(identity, file) for identity in identities}
    failures = output.Failures()
    for identity, plan in plans.items():
        name = identity.name
        try:
            done, status = await changes.reload(identity, plan, prompter())
        except TunnelError as error:
            outcome = "has been reloaded" if isinstance(error, UndeliveredError) else "is unchanged"
            failures.note(error, f"The tunnel {name} {outcome}.")
            continue
        if as_json:
            output.print_json(status.to_json() | {"changes": done})
        else:
            print("\n".join(f"{name}: {line}" for line in _account(done, status)), flush=True)
        if done["needs_restart"]:
            settings = ", ".join(done["needs_restart"])
            words = as_typed(name, identity.project)
            failures.note(TunnelError(f"{name} cannot change {settings} as it runs. Run `tunnelkit restart {words}`."))
    return failures.code


def _running_entries(file: str | None) -> list[Identity]:
    entries = read_file(file)
    running = [each for each in of_project(real_path(file)) if is_running(each)]
    for name in [each.name for each in running if each.name not in entries]:
        words = as_typed(name, real_path(file))
        output.log.warning("%s is no longer in the file. It runs on until `tunnelkit close %s`.", name, words)
    if not any(each.name in entries for each in running):
        registry.check_none_earlier(entries)
        which = f"No entry that {find_file(file)} has now" if running else f"No tunnel of {find_file(file)}"
        raise TunnelError(f"{which} is running. Start them with `tunnelkit up --detach`.")
    return [each for each in running if each.name in entries]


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
