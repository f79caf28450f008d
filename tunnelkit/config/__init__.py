"""Settings and their sources: arguments, the environment and tunnelkit.toml. Together they give a plan."""
