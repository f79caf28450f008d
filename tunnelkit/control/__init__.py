"""`TunnelHandle`, the one interface to a tunnel, and what carries it from one process to another.

    LocalHandle ─────────────────────────────────────────────▶ Engine     on this loop
    SocketHandle ─▶ Peer ═ unix socket ═ Peer ─▶ Host ─▶ LocalHandle ─▶ Engine     in another process

handle.py defines the interface. local.py implements it for an engine on the running loop, which for blocking code is
a loop in a thread. client.py implements it over a socket, whose other end is a `Host` (host.py): either in a worker
process (worker.py starts child.py), or behind the control socket of a named tunnel (server.py). peer.py and
messages.py carry the calls. query.py asks for a status alone, for a command that has no event loop.

No byte of a stream travels in a message. The caller passes one end of a socket pair (borrowed.py), and the tunnel
relays it as it would any client (loans.py). routed.py does the same for a command under `tunnelkit run --route`.

Only local.py, host.py, loans.py, routed.py, server.py and child.py import the engine, so a caller never loads asyncssh.
"""
