"""Locking a tunnel's name before it starts, and preparing its record, the JSON file that it keeps between starts."""

import contextlib
import logging
import os

import anyio

from tunnelkit.config.plan import Plan
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.names import UPGRADE_LOGGER
from tunnelkit.named.identity import as_typed
from tunnelkit.named.registry import check_none_earlier
from tunnelkit.named.state import FORMAT_VERSION, Claim, Identity, Record, StateFiles

log = logging.getLogger(UPGRADE_LOGGER)

_CLAIM_TRIES = 5
_CLAIM_RETRY = 0.02
"""Seconds between tries. `tunnelkit ls` locks a name briefly to correct a stale record, so one refusal is not final."""


async def claim_name(identity: Identity) -> Claim:
    """Lock a tunnel's name and return the claim, which the caller closes. Raises TunnelError if the name is in use."""
    for _ in range(_CLAIM_TRIES):
        if (claim := StateFiles(identity).claim()) is not None:
            return claim
        await anyio.sleep(_CLAIM_RETRY)
    check_none_earlier([] if identity.key else [identity.name])
    words = as_typed(identity.name, identity.project)
    raise SettingsError(f"The tunnel {identity.name} is already running. End it with `tunnelkit close {words}`.")


async def prepare_record(claim: Claim, plan: Plan) -> None:
    """Write the project and the gateway of the tunnel that is about to start into its record, in the current format.

    A record in format version 1 names no project, so it counts as that of a tunnel outside any project. A project's
    tunnel takes such a record over, with its ports and logs, if it has the same name and gateway and no remembered
    ports of its own.

    Raises TunnelError if the record is in a later format or cannot be written, or if the version 1 record is in use.
    """
    earlier = StateFiles(Identity(claim.files.name))

    def is_inherited() -> bool:
        with contextlib.suppress(SettingsError):  # A record in a later format cannot be read, or inherited.
            found = earlier.read()
            return found.version == 1 and found.gateway == plan.shown_gateway
        return False

    with contextlib.ExitStack() as held, claim.changing() as record:
        if plan.project is not None and not record.ports and is_inherited():
            held.enter_context(await claim_name(earlier.identity))
            if is_inherited():  # Another project may have taken it over before we had the lock.
                _take_over(earlier, claim.files, record)
        record.version = FORMAT_VERSION
        record.file = plan.project
        record.gateway = plan.shown_gateway


def note_failure(identity: Identity, error: TunnelError) -> None:
    """Record that a project's tunnel failed before it could start, so that `wait` and `ls --all` can tell of it."""
    with contextlib.suppress(TunnelError), StateFiles(identity).claim() or contextlib.nullcontext() as claim:
        if claim is not None:
            claim.note_end(str(error), error.exit_code)


def _take_over(earlier: StateFiles, files: StateFiles, record: Record) -> None:
    """Move the files of a version 1 record from `earlier` to `files`, and copy its ports into `record`."""
    record.ports = earlier.read().ports
    with files.writing():
        # The record moves in one step, so that at no moment do both tunnels, or neither, remember the ports.
        os.replace(earlier.path("json"), files.path("json"))
    for suffix in ("log.1", "log", "end"):
        with contextlib.suppress(OSError):
            os.replace(earlier.path(suffix), files.path(suffix))
    with contextlib.suppress(OSError):
        os.unlink(earlier.path("sock"))
    log.warning(
        "The tunnel %s of %s has taken over the ports that an earlier release remembered under that name.",
        files.name,
        files.identity.project,
    )
