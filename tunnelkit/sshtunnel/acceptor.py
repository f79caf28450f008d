"""A small threaded server, for the sockets through which tunnelkit reaches a program's own objects."""

import selectors
import socket
import threading
from collections.abc import Callable


class Acceptor:
    """Owns the thread that accepts clients on a bound socket. The socket itself stays the caller's to close.

    Each client gets a thread that calls `serve` and then closes the client.
    """

    def __init__(self, listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        listener.listen()
        self._listener = listener
        self._serve = serve
        # Closing a listener does not wake a thread that waits on it, so `close` writes to this pair.
        self._stop_reader, self._stop_writer = socket.socketpair()
        self._thread = threading.Thread(target=self._accept, name="tunnelkit-acceptor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Accept no more clients. Those being served go on until they hang up."""
        with self._stop_reader, self._stop_writer:
            self._stop_writer.send(b"x")
            self._thread.join()

    def _accept(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._stop_reader, selectors.EVENT_READ)
            while all(ready.fileobj is self._listener for ready, _ in selector.select()):
                try:
                    client, _ = self._listener.accept()
                except ConnectionError:  # it left before it was accepted
                    continue
                threading.Thread(target=self._run, args=[client], name="tunnelkit-client", daemon=True).start()

    def _run(self, client: socket.socket) -> None:
        with client:
            self._serve(client)
