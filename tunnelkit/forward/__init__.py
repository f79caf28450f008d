"""Forwards: their listeners, proxy handshakes and target sources, and the limits on their clients."""
