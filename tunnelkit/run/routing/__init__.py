"""`run --route` on Linux: a command reaches routed names and addresses through the tunnel, with no privilege.

It rests on seccomp, the kernel's filter for system calls. A filter is a tiny program that a process installs for
itself and that all its descendants inherit. For each call it says "allow", "fail", or "ask the supervisor". In the last
case the calling thread sleeps until the supervisor answers: either with a result of its own, or with "go ahead", upon
which the kernel performs the call as if nothing had happened. The manual page is seccomp_unotify(2).

    tunnelkit run ── pipe ── supervisor ── the command and its descendants
         │                                       │
         └──── relay ⇄ loopback connection ⇄ ────┘

When a program connects to a routed address, the supervisor connects the program's socket to a loopback port instead,
and passes the other end of that connection to `run`, whose tunnel relays it like a forward's client. So no byte of a
stream meets the supervisor. When a program asks a DNS server, the supervisor answers in its place, and gives each
routed name a stand-in address that it recognises in a later `connect`.

Whatever names a routed address and cannot be carried is refused, so nothing falls through to the local network. That
guards against accidents. It is no sandbox: a hostile program could change an address after the supervisor has read it.

In the process of `run`:
    checks.py       what must hold before the command starts
    launcher.py     starts the supervisor, and hands its connections to the tunnel

In both:
    pipe.py         the messages between the two
    kernel.py       the system calls that Python does not wrap, among them those that receive and answer a trapped call
    resolver.py     this machine's DNS configuration

In the supervisor, which is a process of its own because the command's descendants may outlive `run`:
    supervisor.py   starts the command under the filter, and stays until the last descendant has ended
    call_filter.py  the filter: which calls are asked about
    memory.py       reading their arguments from the caller's memory
    decisions.py    what each call is answered with
    takeover.py     getting hold of a program's socket; epolls.py helps where that means replacing it
    connections.py  connecting such a socket to the tunnel
    responder.py    taking DNS queries and delivering replies; answers.py makes the replies
    stand_ins.py    the addresses that stand for routed names
"""
