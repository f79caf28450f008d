"""`tunnelkit fleet` and its subcommands."""
