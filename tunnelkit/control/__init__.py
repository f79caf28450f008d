"""The commands that a tunnel takes from another thread or process, and what carries them."""
