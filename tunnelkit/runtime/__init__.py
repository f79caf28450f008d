"""What any asyncio program needs from the system, with nothing about SSH.

`tasks` owns background work, `threads` runs blocking calls, and `loops` makes the event loops that are tunnelkit's own.
`network` looks up names and connects, `sockets` and `peers` ask the kernel about a connection, and `limits` about
descriptors. `files` and `hosts` read and write small files, and `own_file` removes them. `fork` keeps a forked child
from disturbing a tunnel that is its parent's. `windows` has what that system does in its own way. `gauge` and
`horizon` estimate how much a connection can have in flight without building a queue.
"""
