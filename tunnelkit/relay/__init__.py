"""The data path: how bytes get from a client or a program to a target, and back.

    client socket ⇄ Relay  ⇄ Upstream ⇄ link
          program ⇄ Stream ⇄ Upstream ⇄ link

An `Upstream` is a way to one target. `Channel` is the kind that is an SSH channel; `resume` and `control` add others.
The `Opener` makes upstreams, waiting for a link if it must, and `Sessions` does the same for remote commands. A
`Window` limits how much a target may send ahead of its reader, within the tunnel's `Budget` and its `Share` of the
link. `Counters` records what went through, and `refusals` words the gateway's answers for a person.

Throughout, a reader gets an EOF only if the other side sent one. Any other ending is a reset or an error.
"""
