"""The far end: the process on the gateway that holds the connections to targets. docs/resume.md says what it does.

    boot       turns the sources that arrive on stdin into modules
    daemon     forks, and leaves the SSH session
    folder     the private folder and the socket in it
    server     accepts lanes, and decides when to stop
    targets    relays each stream to its target
    connector  looks names up, and connects
    sshd       identifies and ends the sshd processes of the tunnel's lost links

This code is sent to the gateway, so it must run on Python 3.8 with only the standard library and the modules that
`launch.SHIPPED` lists.
"""
