"""Running the command of a `Match exec` line in ssh_config."""

from subprocess import DEVNULL

from tunnelkit.ssh.program import Program
from tunnelkit.ssh.ssh_config.syntax import Invalid

EXEC_TIMEOUT = 30.0
"""How long one `Match exec` may run, in seconds. It allows a slow probe of a network, and ends one that hangs."""


def run(command: str) -> bool:
    """Return whether a `Match exec` command exits with 0 in the user's shell. Raises Invalid if it has no answer."""
    try:
        # With a session of its own the command has no terminal, and a timeout can end its children too.
        program = Program(command, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
        program.finish(EXEC_TIMEOUT)
    except TimeoutError:
        raise Invalid(f"did not finish in {EXEC_TIMEOUT:g} s. Make it faster, and let it ask for nothing.") from None
    except (OSError, ValueError) as error:
        raise Invalid(f"could not start a shell: {error}. Check SHELL.") from None
    if (status := program.process.returncode) < 0:
        raise Invalid(f"was ended by signal {-status}. Try the command in a shell.")
    return status == 0
