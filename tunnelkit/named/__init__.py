"""Named tunnels: whose a name is, what is stored under it, and how a command gets the tunnel that it asks for.

A named tunnel is a name within a project (one tunnelkit.toml, known by its real path), or a name of the user's own.

Finding one
    identity.py turns a typed name into an `Identity`, and derived.py names a tunnel that was given no name.
    state.py has the files and the lock of one identity, and registry.py asks the tunnels that are running.
Using one
    A command describes what it wants as a `Request` (request.py). `acquire` (acquire.py) gives it a handle: of the
    running tunnel if that `matches` (match.py), and otherwise of one that logs in for it. changes.py changes one.
    exported.py refuses to start an entry from the variables that `env` has printed for it.
Being one
    service.py runs an engine under a name, with its remembered ports (ports.py) and its log (logs.py), once
    records.py has taken the name. It does so in this process (foreground.py), or in one that detach.py starts
    (background.py).

identity.py, state.py, registry.py, holders.py and logs.py import neither pydantic nor asyncssh.
"""
