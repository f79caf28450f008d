"""Deciding whether a hop is the host that was asked for, before any credential is sent to it.

`evidence` gathers what is on record about a hop, with `known_hosts` and `revocation` to read the files. `judge` is the
pure function that accepts or refuses a key on that evidence. `check` applies it to one connection, and records a new
key once the host has proved it. `pin_types` remembers which type of key to ask a pinned host for.

The rules are OpenSSH's, and tests compare them with real ssh. docs/trust.md lists the deliberate differences.
"""
