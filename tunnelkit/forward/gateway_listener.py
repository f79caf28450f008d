"""Asking the gateway to listen, for a reverse forward, and explaining its refusal."""

import contextlib
from collections.abc import Callable

import asyncssh

from tunnelkit.errors import ListenError
from tunnelkit.model.addresses import EVERY_ADDRESS, Endpoint
from tunnelkit.relay.opener import Sizes
from tunnelkit.ssh.link import Link


async def listen_on_gateway(
    link: Link, where: Endpoint, accept: Callable[..., asyncssh.SSHTCPSession[bytes]], sizes: Sizes
) -> list[asyncssh.SSHListener]:
    """Return the gateway's listeners for `where`, which the caller closes. There are none if it refuses."""

    async def ask(host: str, port: int) -> list[asyncssh.SSHListener]:
        with contextlib.suppress(asyncssh.ChannelListenError):
            if where.path:
                return [await link.connection.create_unix_server(accept, where.path, **sizes)]  # type: ignore[arg-type]
            return [await link.connection.create_server(accept, host, port, **sizes)]
        return []

    host = "" if where.host == EVERY_ADDRESS else where.host or "localhost"
    # Asked for "localhost", sshd is content with ::1 alone. 127.0.0.1, which we show, would then lead to whichever
    # program has that port. So each is asked for by itself, and "localhost" only where PermitListen insists on it.
    if host == "localhost" and link.is_openssh and not where.path:
        if first := await ask("127.0.0.1", where.port):
            return first + await ask("::1", first[0].get_port())
        for only_ipv6 in await ask("::1", where.port):
            only_ipv6.close()
            return []
    return await ask(host, where.port)


def listen_refused(link: Link, where: Endpoint, had_it: bool) -> ListenError:
    """Return the error for a refusal, for which sshd gives no reason. `had_it` is whether an earlier link listened."""
    if where.path:
        why = "A socket stays behind when its session ends, unless sshd_config has `StreamLocalBindUnlink yes`."
    elif not had_it:
        why = "It is in use, perhaps by a lost session (ClientAliveInterval in sshd_config frees it)."
    elif link.hop.settings.resume:
        why = "It is in use. If this tunnel's lost session holds it, the far end ends that session."
    else:
        why = (
            "It is most likely held by this tunnel's lost session, which sshd has not noticed is gone. With `resume`, "
            "tunnelkit ends that session itself; ClientAliveInterval in sshd_config makes sshd notice sooner."
        )
    shown = where if where.host or where.path else f"port {where.port}"
    limits = "AllowStreamLocalForwarding" if where.path else "AllowTcpForwarding, PermitListen"
    return ListenError(f"The {link.hop} will not listen on {shown}. {why} Or it is prohibited ({limits}).")
