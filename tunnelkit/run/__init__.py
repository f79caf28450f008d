"""`tunnelkit run`, `remote` and `connect`: commands that get a tunnel from `acquire`, use it for one job, and exit.

command.py is `tunnelkit run`: it starts a local command (local_command.py, which also passes on signals) with the
variables and placeholders that say where the forwards are (variables.py), and with a proxy if asked (proxy.py).
With routes and no proxy, routing/ starts the command under a supervisor.
stdio.py is `tunnelkit remote` and `connect`, which join a remote command or a target to our standard streams.
"""
