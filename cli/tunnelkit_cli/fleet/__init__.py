"""`tunnelkit fleet` and its subcommands, which parse, call `tunnelkit.fleet` and print.

`group` has the options that all share, and `settings` turns those into a connected client, as fleetctl would read them.
`commands` has the subcommands that only read, and `units` those that change units. `files` finds and reads unit files.
"""
