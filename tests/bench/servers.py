"""The benchmark's target and its slow link, each a process of its own. Each prints its port.

A client sends the target one letter and an eight-byte size: D to download that much, U to upload it, E for an echo,
R to get that much for each further byte, or T for the total that has been uploaded.
"""

import asyncio
import signal
import sys
import threading

from tests.lab.link import FaultyLink
from tunnelkit.runtime import loops
from tunnelkit.runtime.limits import raise_descriptor_limit

ZEROS = bytes(1 << 18)
BUFFER = memoryview(bytearray(1 << 20))


class Target(asyncio.BufferedProtocol):
    header, left, paused = b"", 0, False
    uploaded = 0

    def connection_made(self, transport):
        self.transport = transport

    def get_buffer(self, hint):
        return BUFFER

    def buffer_updated(self, size):
        start = 9 - len(self.header)
        if start:
            self.header += BUFFER[: min(start, size)]
            if len(self.header) < 9:
                return
            self.left = int.from_bytes(self.header[1:])
        if self.header[:1] == b"E":
            self.transport.write(bytes(BUFFER[start:size]))
        elif self.header[:1] == b"R":
            self.transport.write(bytes(self.left * (size - start)))
        elif self.header[:1] == b"T":
            self.transport.write(Target.uploaded.to_bytes(8))
        elif self.header[:1] == b"U":
            Target.uploaded += size - start
            self.left -= size - start
            if not self.left:
                self.transport.write(b".")
        else:
            self.resume_writing()

    def pause_writing(self):
        self.paused = True

    def resume_writing(self):
        self.paused = False
        while self.header[:1] == b"D" and not self.paused and not self.transport.is_closing():
            chunk = ZEROS[: self.left]
            self.left -= len(chunk)
            self.transport.write(chunk) if chunk else self.transport.close()


async def serve_target():
    server = await asyncio.get_running_loop().create_server(Target, sys.argv[2], 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    raise_descriptor_limit()
    if sys.argv[1] == "target":
        loops.run(serve_target())
    with FaultyLink(int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]) or None) as link:
        signal.signal(signal.SIGUSR1, lambda *_: link.freeze(only_open=True))
        signal.signal(signal.SIGUSR2, lambda *_: link.cut())
        print(link.port, flush=True)
        threading.Event().wait()
