"""Proving who we are to a hop: keys, passwords and a person's answers."""
