"""Keeping links alive: the pool, a keeper for each link, and the rule for what is retried."""
