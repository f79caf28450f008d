"""`tunnelkit restart`."""

from tunnelkit.config.settings import SETTINGS
from tunnelkit.errors import SettingsError
from tunnelkit.named import changes
from tunnelkit.named.identity import identify
from tunnelkit_cli import output
from tunnelkit_cli.arguments import Names
from tunnelkit_cli.options import Flags, with_flags
from tunnelkit_cli.terminal import prompter


@with_flags(without=SETTINGS)
async def restart(flags: Flags, names: Names = None, as_json: output.Json = False) -> int:
    """Close tunnels, and start them again in the background on the same ports.

    An entry starts from its file, and one of your own with the settings and forwards that it had. A mistake in the
    file is found before anything is closed, and one of your own is closed only after a trial login.
    """
    if not names:
        raise SettingsError("Say which tunnel to restart. See `tunnelkit ls`.")
    identities = [identify(name, flags.file) for name in names]
    plans = {each: await changes.plan_to_restart(each, flags.file) for each in identities}
    failures = output.Failures()
    for identity, plan in plans.items():
        with failures.reported():
            status = await changes.restart(identity, plan, prompter(), on_loss=failures.note)
            output.print_ready(status, as_json, f"{status.name}." if len(plans) > 1 else "")
    return failures.code
