"""The public classes and functions of the library. They are thin: all the work is done through a `TunnelHandle`.

entrance.py has `open`, `start` and `attach`, which differ only in how they get a handle. `async with` wraps that
handle in a `Tunnel` (tunnel.py). `with` wraps it in a `BlockingTunnel` (blocking.py), which keeps it on a loop in a
thread, and calls `on_event` from another (callbacks.py). forwards.py has the members that the two share.
"""
