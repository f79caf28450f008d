"""`tunnelkit restart`."""

import contextlib

from tunnelkit.errors import SettingsError, TunnelError, UndeliveredError
from tunnelkit.named import changes, registry
from tunnelkit.named.identity import identify
from tunnelkit.runtime import loops
from tunnelkit_cli import hints, output
from tunnelkit_cli.arguments import File, Names
from tunnelkit_cli.help import App
from tunnelkit_cli.terminal import prompter

app = App()


@app.command()
def restart(names: Names = None, file: File = None, as_json: output.Json = False) -> int:
    """Close tunnels, and start them again in the background on the same ports.

    An entry starts from its file, and one of your own with the settings that it had. A mistake in the file is found
    before anything is closed.
    """
    if not names:
        raise SettingsError("Say which tunnel to restart. See `tunnelkit ls`.")
    identities = [identify(name, file) for name in names]
    for own in (each for each in identities if each.project is None):
        registry.check_known(own, file)
    plans = {identity: loops.run(changes.plan_to_restart(identity, file)) for identity in identities}
    codes = []
    for identity, plan in plans.items():
        try:
            try:
                with contextlib.suppress(registry.NotRunning):
                    loops.run(registry.close(identity))
            except UndeliveredError as error:  # The tunnel has closed all the same.
                output.report(error)
                codes.append(error.exit_code)
            status = loops.run(changes.start_again(plan, prompter()))
            output.print_ready(status, as_json, f"{status.name}." if len(plans) > 1 else "")
        except TunnelError as error:
            output.report(hints.with_holder(error))
            codes.append(error.exit_code)
    return codes[0] if codes else 0
