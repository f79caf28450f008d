"""Values and their parsing: addresses, settings, the environment and tunnelkit.toml. No sockets."""
