"""`tunnelkit.attach`."""

import importlib
import os
from types import TracebackType
from typing import TYPE_CHECKING

from tunnelkit.config.options import Path
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.names import check_tunnel_name
from tunnelkit.runtime.threads import in_thread

if TYPE_CHECKING:  # Each form loads only its own machinery.
    from tunnelkit.api.blocking import BlockingTunnel
    from tunnelkit.api.tunnel import Tunnel
    from tunnelkit.control.attachment import Attachment


class Attaching:
    """A running tunnel that is about to be used, by `with` or `async with`. It can be entered again once left."""

    _blocking: "BlockingTunnel"
    _attachment: "Attachment"

    def __init__(self, name: str, file: str | None) -> None:
        self._name = check_tunnel_name(name.removeprefix("@"))
        self._file = file
        self._entered = False

    def __enter__(self) -> "BlockingTunnel":
        from tunnelkit.api.blocking import BlockingTunnel

        self._check_not_entered()
        self._blocking = BlockingTunnel(self._attach)
        self._entered = True
        return self._blocking

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._entered = False
        self._blocking.__exit__(kind, error, traceback)

    async def __aenter__(self) -> "Tunnel":
        self._check_not_entered()
        for module in ("tunnelkit.api.tunnel", "tunnelkit.service.borrowing"):  # The loop must not stand still.
            await in_thread(importlib.import_module, module)
        from tunnelkit.api.tunnel import Tunnel

        self._attachment = await self._attach()
        self._entered = True
        return Tunnel(self._attachment)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        from tunnelkit.control import commands

        self._entered = False
        try:
            if isinstance(error, Exception) and (note := await self._attachment.call(commands.note_for, str(error))):
                error.add_note(note)
        except TunnelError:
            pass  # The tunnel has ended, or is too old to know. The program's own error matters more.
        finally:
            await self._attachment.close()

    async def _attach(self) -> "Attachment":
        from tunnelkit.config.sources import make_plan
        from tunnelkit.service import running
        from tunnelkit.service.borrowing import borrow
        from tunnelkit.service.wanted import FromEntry

        running.check_known(self._name)
        return await borrow(self._name, FromEntry(lambda: make_plan(f"@{self._name}", file=self._file), self._file))

    def _check_not_entered(self) -> None:
        if self._entered:
            raise SettingsError("This tunnel is already attached. Call tunnelkit.attach() again for a second use.")


def attach(name: str, *, file: Path | None = None) -> Attaching:
    """The running tunnel of that name, for `with` (a BlockingTunnel) or `async with` (a Tunnel). It never logs in.

    Entering returns once the tunnel is ready. It raises TunnelError if none is running, and SettingsError if the one
    that is does not lead where this project's entry (in `file`, or tunnelkit.toml) does. Leaving, or closing, ends
    only the streams and forwards that were made through it: the tunnel runs on.
    """
    return Attaching(name, None if file is None else os.fspath(file))
