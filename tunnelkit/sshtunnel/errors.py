"""sshtunnel's two exceptions. Where tunnelkit raised an error of its own, that is the `__cause__`."""


class BaseSSHTunnelForwarderError(Exception):
    """The gateway could not be reached or logged in to, or the forwarder is not started. `value` is the message."""

    def __init__(self, *args: object, value: object = None) -> None:
        super().__init__(*args)
        if value is None:
            value = args[0] if args else ""
        self.value = value

    def __str__(self) -> str:
        return str(self.value)


class HandlerSSHTunnelForwarderError(BaseSSHTunnelForwarderError):
    """None of the forwarder's tunnels could be opened."""
