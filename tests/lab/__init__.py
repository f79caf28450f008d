"""Real servers, a faulty link and small targets, all on loopback and in scratch folders."""
