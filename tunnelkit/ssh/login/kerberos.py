"""Logging in with a Kerberos ticket, which SSH calls `gssapi-with-mic`. It needs the `kerberos` extra.

Many ssh_config files turn this on for users who have no ticket. So nothing here is an error: what went wrong is only a
note in the message of a login that has failed in every other way too.
"""

import contextlib
import importlib
import os
import re
import sys
import time

import anyio
from asyncssh.gss import GSSClient, GSSError, gss_available  # type: ignore[attr-defined]

from tunnelkit.model.secrets import printable
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.login.keyring import KeyReads

METHOD = "gssapi-with-mic"

_PATIENCE = 2.0
"""A login goes on without a ticket that is not found in so many seconds."""
_JITTER = 2.0
"""The end of a ticket is worked out from whole seconds that are left, so two readings of it differ slightly."""


class Ticket:
    """One login's use of the user's ticket. Call `find` before the handshake."""

    def __init__(self, hop: Hop, reads: KeyReads) -> None:
        self.context: GSSClient | None = None
        """What asyncssh needs in order to offer the ticket, or None if there is none to offer."""
        self.is_taken = False
        """Whether the server has said that it takes tickets."""
        self.was_sent = False
        self._hop = hop
        self._reads = reads
        self._is_on = METHOD in hop.config.preferred_authentications
        self._problem = "There is no Kerberos ticket, or it has expired. Run kinit."

    async def find(self) -> None:
        """Look for a ticket if ssh_config asks for that. A later ticket then counts as a change of keys."""
        if self._is_on and gss_available:
            with anyio.move_on_after(_PATIENCE):
                end, self.context = await in_thread(self._open)
                self._reads.watch(lambda: _end_of_ticket() > end + _JITTER)

    def notes(self, is_last_hope: bool) -> list[str]:
        """Return why no ticket got us in. Few users have one, so that is said only if it may be why the login failed.

        With `is_last_hope`, the server has not rejected a key or a password.
        """
        if self.was_sent:
            return [self._problem] if self._problem else []
        if not self.is_taken or not (is_last_hope or _has_cache()):
            return []
        if not self._is_on:
            return ["It takes Kerberos tickets. To offer one, set GSSAPIAuthentication yes."]
        if not gss_available:
            return ["It takes Kerberos tickets. To offer one, install tunnelkit with its extra: tunnelkit[kerberos]."]
        return [self._problem]

    def _open(self) -> tuple[float, GSSClient | None]:
        config = self._hop.config
        end = _end_of_ticket()
        if not end and sys.platform != "win32":
            return end, None
        try:
            context = GSSClient(
                config.gssapi_server_identity or config.hostname, None, config.gssapi_delegate_credentials
            )
        except GSSError:
            return end, None
        step = context.step

        def step_and_note(token: bytes | None = None) -> bytes | None:
            try:
                return step(token)
            except GSSError as error:  # asyncssh goes on to the next method, and drops the cause.
                detail = re.sub(r"Major \(\d+\): (Unspecified.*?, )?|(, )?Minor \(\d+\): (Success)?", " ", str(error))
                self._problem = f"Kerberos failed: {printable(detail)}."
                raise

        context.step = step_and_note  # type: ignore[method-assign]
        self._problem = ""
        return end, context


def _end_of_ticket() -> float:
    """Return when the user's ticket expires, or 0 if there is none or the system renews it by itself. Blocks."""
    if sys.platform != "win32":
        with contextlib.suppress(GSSError):
            if left := importlib.import_module("gssapi").Credentials(usage="initiate").lifetime:
                return time.time() + float(left)
    return 0.0


def _has_cache() -> bool:
    """Whether there is a sign that the user has Kerberos tickets."""
    return "KRB5CCNAME" in os.environ or (sys.platform != "win32" and os.path.exists(f"/tmp/krb5cc_{os.getuid()}"))
