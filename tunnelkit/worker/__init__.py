"""A tunnel in another process, and the channel that controls it."""
