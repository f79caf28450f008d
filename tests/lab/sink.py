"""A target that reads uploads slowly, and notes how much of each came and how it ended."""

import socket
import socketserver
import threading
import time


class Sink(socketserver.ThreadingTCPServer):
    """Reads `rate` bytes a second from each client while `reading` is set. With `half_close` it first sends its EOF.

    Its receive buffer is small, so that an upload waits in the tunnel. `uploads` gets `(size, "eof" or "reset")`.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, rate=1 << 20, half_close=False):
        self.rate, self.half_close = rate, half_close
        self.uploads, self.received, self.accepted = [], 0, 0
        self.reading = threading.Event()
        self.reading.set()
        super().__init__(("127.0.0.1", 0), None)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self.address = "{}:{}".format(*self.server_address)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, sock, _):
        self.accepted += 1
        size, ending = 0, "eof"
        try:
            if self.half_close:
                sock.shutdown(socket.SHUT_WR)
            while self.reading.wait() and (data := sock.recv(1 << 15)):
                size += len(data)
                self.received += len(data)
                time.sleep(len(data) / self.rate)
            if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                ending = "reset"
        except OSError:
            ending = "reset"
        self.uploads.append((size, ending))

    def __exit__(self, *error):
        self.rate = float("inf")
        self.reading.set()
        self.shutdown()
        self.server_close()
