"""Connections that outlive their link: the `resume` setting.

sshd closes its connections to targets when a link dies. So a small process on the gateway, the far end, holds them
instead, and this side, the near end, reaches it again over each new link.

    client ⇄ Relay ⇄ Connection ⇄ Streams ⇄ lanes ⇄ sshd ⇄ unix socket ⇄ Streams ⇄ Target ⇄ target

    resumer      keeps a working far end on the gateway in use, and opens connections on it
    launch       starts a far end, over an SSH session
    near_end     our side of one far end: its connections, and whether it is still alive
    lanes        the channels to one far end, on whatever links its gateway has
    lane_channel one of those channels
    connection   one resumable connection, as an upstream
    protocol/    what the two ends say to each other, with no I/O
    far/         the program that runs on the gateway
"""
