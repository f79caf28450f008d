"""One running tunnel: the `Engine`, and the parts that it is made of.

`Engine` joins a `Plan` to a pool of links, a `ForwardSet` and the streams of a program. Its `Lifecycle` has the one
table of phases. Every purposeful end of connections goes through `ending`, and every change of forwards through
`change`, which `reload` uses to follow a file. `gateways` prepares the dials, `services` follows Consul, and `idleness`
notices disuse. The `Reporter` tells the log and the program what happens, and `summaries` words it for the health port.
"""
