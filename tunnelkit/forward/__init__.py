"""Forwards: the places where a tunnel listens, and where it leads each client.

`base.BaseForward` holds the relays of a forward's clients. A `LocalForward` accepts them on this machine, through a
`Listener` that outlives every link, and asks a source in `targets` for each client's upstream: a fixed target, one of a
Consul service's `instances`, or whatever a SOCKS or HTTP proxy client asks for. A `ReverseForward` has the gateway
listen, and connects its clients to a target on this side. All forwards share one `Admission`, which limits how many
clients a tunnel has.
"""
