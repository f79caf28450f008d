"""`tunnelkit consul` and its subcommands."""
