"""`tunnelkit consul` and its subcommands, which parse, call `tunnelkit.consul` and print.

`group` has the options that all share, and `client` turns those into a connected client. `commands` gathers the
subcommands, most of which are in `kv` and `config`. `folders` decides which files of a folder may be uploaded.
"""
