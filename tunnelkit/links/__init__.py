"""Keeping links alive: the pool, its keeper, racing gateways, noticing silence, and the rule for what is retried."""
