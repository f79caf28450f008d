"""Named tunnels: which tunnel a name means, what is stored under it, and how a command gets the tunnel it asks for.

A named tunnel either belongs to a project (one tunnelkit.toml, known by its real path), where it is started from an
entry of that file, or it belongs to no project and is called one of the user's own. Another process can borrow a
running named tunnel, which means using it through its control socket without logging in.

Finding a tunnel
    identity.py turns a typed name into an `Identity`, and derived.py names a tunnel that was given no name.
    state.py has the files and the lock of one identity, and registry.py queries the tunnels that are running.
    connection.py connects to one, and closes it. holders.py finds the tunnel that is listening on an address.
Using a tunnel
    A command describes what it wants as a `Request` (request.py). `acquire` (acquire.py) gives it a handle on the
    running tunnel if that `matches` the request (match.py), and otherwise logs in. changes.py changes a running
    tunnel. exported.py refuses to start an entry from the variables that `tunnelkit env` has printed for it.
Running a tunnel
    records.py takes the name. service.py then runs an engine under it, with its remembered ports (ports.py) and its
    log (logs.py and log_file.py), either in this process (foreground.py) or in one that detach.py starts
    (background.py).

identity.py, state.py, registry.py and logs.py import none of pydantic, asyncssh and asyncio, which keeps `tunnelkit ls`
and `tunnelkit status` quick. connection.py and holders.py import only asyncio of the three.
"""
