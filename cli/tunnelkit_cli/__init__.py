"""The `tunnelkit` command. Each module parses, calls and prints; none is a Python API."""
