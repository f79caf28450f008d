"""Just enough HTTP for a Target's handler."""

import functools


async def read_request(reader):
    """The method, the target, the headers in lower case, and the body."""
    start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
    return *start.split()[:2], headers, await reader.readexactly(int(headers.get("content-length", 0)))


def reply(body=b"", status=200, headers=b""):
    return b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n%b\r\n%b" % (status, len(body), headers, body)


def over_tls(handler, context):
    """The handler for a Target that speaks TLS. Starting it in the handler could miss an early ClientHello."""
    wrapped = functools.partial(handler)
    wrapped.tls = context
    return wrapped
