"""`tunnelkit restart`."""

from tunnelkit.errors import SettingsError
from tunnelkit.named import changes, registry
from tunnelkit.named.identity import identify
from tunnelkit_cli import output
from tunnelkit_cli.arguments import File, Names
from tunnelkit_cli.terminal import prompter


async def restart(names: Names = None, file: File = None, as_json: output.Json = False) -> int:
    """Close tunnels, and start them again in the background on the same ports.

    An entry starts from its file, and one of your own with the settings that it had. A mistake in the file is found
    before anything is closed.
    """
    if not names:
        raise SettingsError("Say which tunnel to restart. See `tunnelkit ls`.")
    plans = {each: await changes.plan_to_restart(each, file) for each in [identify(name, file) for name in names]}
    failures = output.Failures()
    for identity, plan in plans.items():
        with failures.reported():
            await registry.close(identity, on_loss=failures.note)
            status = await changes.start_again(plan, prompter())
            output.print_ready(status, as_json, f"{status.name}." if len(plans) > 1 else "")
    return failures.code
