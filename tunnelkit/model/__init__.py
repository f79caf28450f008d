"""Addresses, status and events: plain values, and the rules for showing them."""
