"""One plain HTTP request through the proxy, and its response.

A client may send its next request, for any host, on the same connection. So both messages are parsed to their ends,
whatever follows the request is dropped, and the response says that the connection closes.
"""

import asyncio
from http import HTTPStatus

import h11

from tunnelkit.errors import GatewayError
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.secrets import printable
from tunnelkit.relay.upstream import Upstream

MAX_HEAD = 64 * 1024
"""The limit on the head of a request or a response, and on its trailers."""

_MAX_REASON = 300
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"upgrade"}
_FRAMING = {b"content-length", b"transfer-encoding"}


def end_to_end(message: h11.Request | h11.Response) -> list[tuple[bytes, bytes]]:
    """A message's headers for its next hop, which is to close afterwards."""
    named = [value.lower().split(b",") for name, value in message.headers if name == b"connection"]
    dropped = _HOP_BY_HOP | ({name.strip() for names in named for name in names} - _FRAMING)
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        dropped.add(b"content-length")  # With both, the next hop might see another end than we do.
    kept = [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]
    return [*kept, (b"Connection", b"close")]


def error_response(status: int, cause: str, headers: str = "") -> bytes:
    """The cause is in the first line too, as that is all that most clients show of a refused CONNECT."""
    body = f"tunnelkit: {cause}\n".encode(errors="replace")
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}: {printable(cause, _MAX_REASON)}\r\n{headers}"
        f"Content-Type: text/plain; charset=utf-8\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode("ascii", "replace") + body


class Exchange(Upstream):
    """Owns the real upstream, and both parsers. It takes from the real one only while it holds nothing.

    `client` has just read the head of its request, which goes on as `request`.
    """

    def __init__(self, client: h11.Connection, request: h11.Request, target: Endpoint, upstream: Upstream) -> None:
        super().__init__(upstream.counters)
        self._client = client
        self._server = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD)
        self._target = target
        self._upstream = upstream
        upstream.on_change = self._changed
        self._to_target(request)
        self._pass_on_request()
        self._pass_on_response()

    @property
    def buffered(self) -> int:
        return self._upstream.buffered + sum(map(len, self.backlog))

    @property
    def unsent(self) -> int:
        return self._upstream.unsent

    @property
    def accepts_data(self) -> bool:
        return not self.closed and self._client.their_state is h11.SEND_BODY and self._upstream.accepts_data

    @property
    def error(self) -> GatewayError:
        return self._upstream.error

    def delivered(self, size: int) -> None:
        self._pass_on_response()

    def has_room(self) -> bool:
        return not self.accepts_data or self._upstream.has_room()

    def write(self, data: bytes | memoryview) -> None:
        self._client.receive_data(bytes(data))
        self._pass_on_request()

    def write_eof(self) -> None:
        if not self.closed:
            self._upstream.write_eof()

    def close(self) -> None:
        if not self.closed:
            self._upstream.close()

    def _let_go(self, flush: bool) -> None:
        if not self.closed:
            self.closed = True
            self._upstream.discard(flush)

    def _changed(self) -> None:
        self._pass_on_response()
        self.on_change()

    def _pass_on_request(self) -> None:
        try:
            while self.accepts_data and isinstance(event := self._client.next_event(), h11.Data | h11.EndOfMessage):
                self._to_target(event)
        except h11.ProtocolError:
            self._fail(400, "The body of the request is malformed.")

    def _pass_on_response(self) -> None:
        upstream = self._upstream
        try:
            while not self.backlog and not self.closed:
                if upstream.backlog:
                    self._receive(upstream.take())
                elif upstream.eof:
                    self._receive(b"")
                elif upstream.closed:
                    self._fail(502, str(upstream.error) if upstream.cut else f"{self._target} has gone.")
                else:
                    return
        except h11.ProtocolError:
            self._fail(502, f"The target {self._target} hung up, or gave no valid HTTP response.")

    def _receive(self, data: bytes) -> None:
        """No data means the target's EOF."""
        self._server.receive_data(data)
        is_modern = self._client.their_http_version == b"1.1"
        while (event := self._server.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Response):
                self._to_client(
                    h11.Response(status_code=event.status_code, reason=event.reason, headers=end_to_end(event))
                )
            elif isinstance(event, h11.Data):
                self._to_client(event)
            elif isinstance(event, h11.InformationalResponse):
                if is_modern:
                    self._to_client(h11.InformationalResponse(status_code=event.status_code, headers=event.headers))
            else:
                self._to_client(event if is_modern and isinstance(event, h11.EndOfMessage) else h11.EndOfMessage())
                return self._end(is_whole=True)

    def _to_target(self, event: h11.Event) -> None:
        data = self._server.send(event)
        if data and self._upstream.accepts_data:
            self._upstream.write(data)

    def _to_client(self, event: h11.Event) -> None:
        if data := self._client.send(event):
            self.backlog.append(data)

    def _fail(self, status: int, cause: str) -> None:
        """Once a response has begun, only a reset can tell the client that it is not whole."""
        can_answer = self._client.our_state is h11.SEND_RESPONSE
        if can_answer:
            self.backlog.append(error_response(status, cause))
        self.cut = self._upstream.cut and not can_answer
        self.was_reset = self._upstream.was_reset and not can_answer
        self._end(is_whole=can_answer)

    def _end(self, is_whole: bool) -> None:
        self.eof = is_whole
        self.closed = True
        self._upstream.discard()
        asyncio.get_running_loop().call_soon(lambda: self.on_change())  # The owner may be calling us right now.
