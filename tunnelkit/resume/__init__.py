"""Connections that outlive their link: the protocol, the near end here, and the far end on the gateway."""
