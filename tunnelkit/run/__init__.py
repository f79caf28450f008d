"""Commands that last for one use of a tunnel, which each gets from `acquire`.

command.py is `tunnelkit run`: it starts a local command (local_command.py, which also passes on signals) with the
variables and placeholders that say where the forwards are (variables.py), and with a proxy if asked (proxy.py).
With routes and no proxy, routing/ starts the command under a supervisor.
stdio.py is `tunnelkit remote` and `tunnelkit connect`, which join the other side to this process's standard streams.
"""
