"""Keeping a tunnel supplied with links, which are live SSH connections to its gateways.

- `pool.LinkPool` is what the rest of tunnelkit sees. It hands out links, and holds clients while there is none.
- `keeper.LinkKeeper` fills the pool. From the state of the links it works out which dial is needed, and makes it.
- `race.race` lets several gateways compete for one link.
- `dialler.Dialler` dials one gateway, and decides which failures are worth another try.
- `silence.SilenceWatch` notices within about a second that a link has stopped answering.
- `outage.OutageLog` keeps what is logged of an outage to a few lines.

This package decides whether to dial. When a dial may start is decided, for all tunnels together, by `ssh.pace`.
"""
