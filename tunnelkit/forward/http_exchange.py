"""One plain HTTP request through the proxy, and its response.

A client may send its next request, for any host, on the same connection. So both messages are parsed to their ends,
whatever follows the request is dropped, and the response says that the connection closes. The two directions are
independent: a body goes on being sent after the server has answered. Once the server has agreed to an `Upgrade`, as
for a WebSocket, bytes pass unchanged.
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
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te"}
_NEVER_DROPPED = {b"content-length", b"transfer-encoding", b"upgrade"}
"""These headers go on even if `Connection` names them."""


def onward_headers(message: h11.Request | h11.Response) -> list[tuple[bytes, bytes]]:
    """Return the headers with which a message goes on to its next hop."""
    fields = dict(message.headers)
    lists = [value.lower().split(b",") for name, value in message.headers if name == b"connection"]
    named = {name.strip() for names in lists for name in names}
    options = [b"close"]
    if isinstance(message, h11.Request) and b"upgrade" in fields:
        # What `Connection` names belongs to the upgrade, as h2c's settings do, so it goes on too.
        options = [b"Upgrade", *sorted(named & fields.keys() - _HOP_BY_HOP - _NEVER_DROPPED)]
        named = set()
    elif isinstance(message, h11.Request) and fields.keys() & {b"content-length", b"transfer-encoding"}:
        options = [b"keep-alive"]  # A server that is told to close may do so as it answers, with the body unread.
    dropped = _HOP_BY_HOP | (named - _NEVER_DROPPED)
    if b"transfer-encoding" in fields:
        dropped.add(b"content-length")  # With both, the next hop might see the message end elsewhere than we do.
    kept = [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]
    return [*kept, (b"Connection", b", ".join(options))]


def error_response(status: int, cause: str, headers: str = "") -> bytes:
    """Return a response of the proxy's own, with these extra header lines.

    The cause is in the status line as well as the body, as that line is all that most clients show of a failed CONNECT.
    """
    body = f"tunnelkit: {cause}\n".encode(errors="replace")
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}: {printable(cause, _MAX_REASON)}\r\n{headers}"
        f"Content-Type: text/plain; charset=utf-8\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode("ascii", "replace") + body


class Exchange(Upstream):
    """An upstream that rewrites one request and its response on their way through the real upstream, which it owns.

    It changes only the bytes. Flow control, delivery and the way that the connection ends are the real upstream's, so a
    relay treats an upload through it like any other. `client` has just read a request's head, which goes on as
    `request`.
    """

    def __init__(self, client: h11.Connection, request: h11.Request, target: Endpoint, upstream: Upstream) -> None:
        super().__init__(upstream.counters)
        self._client = client
        self._server = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD)
        self._target = target
        self._upstream = upstream
        self._early = b""
        """What the client has sent after asking for an upgrade, before the server has agreed."""
        upstream.on_change = self._changed
        self._to_target(self._server.send(request))
        self._pass_on_request()
        self._pass_on_response()

    @property
    def buffered(self) -> int:
        return self._upstream.buffered + sum(map(len, self.backlog))

    @property
    def unsent(self) -> int:
        return self._upstream.unsent

    @property
    def is_delivered(self) -> bool:
        return self._upstream.is_delivered

    @property
    def round_trip(self) -> float:
        return self._upstream.round_trip

    @property
    def quantum(self) -> int:
        return self._upstream.quantum

    @property
    def accepts_data(self) -> bool:
        has_sent_all = self._client.their_state in (h11.DONE, h11.MUST_CLOSE)
        return not has_sent_all and not self.closed and self._upstream.accepts_data

    @property
    def error(self) -> GatewayError:
        return self._upstream.error

    def delivered(self, size: int) -> None:
        self._pass_on_response()

    def has_room(self) -> bool:
        return not self.accepts_data or (not self._early and self._upstream.has_room())

    def write(self, data: bytes | memoryview) -> None:
        if self._client.their_state is h11.SWITCHED_PROTOCOL:
            self._upstream.write(data)
        elif self._client.their_state is h11.SEND_BODY:
            self._client.receive_data(bytes(data))
            self._pass_on_request()
        else:
            self._early += data

    def write_eof(self) -> None:
        if not self.closed:
            self._upstream.write_eof()

    def close(self) -> None:
        if not self.closed:
            self._upstream.close()

    def _let_go(self, flush: bool) -> None:
        self.closed = True
        self._upstream.discard(flush)

    def _changed(self) -> None:
        self._pass_on_response()
        self.on_change()

    def _pass_on_request(self) -> None:
        try:
            while isinstance(event := self._client.next_event(), h11.Data | h11.EndOfMessage):
                self._to_target(self._server.send(event))
                if isinstance(event, h11.EndOfMessage):
                    self._early = self._client.trailing_data[0]
                    break
        except h11.ProtocolError:
            self._fail(400, "The body of the request is malformed.")
        else:
            self._note_progress()

    def _pass_on_response(self) -> None:
        """Take from the real upstream only while nothing is held here, so that its window is what limits memory."""
        upstream = self._upstream
        try:
            while upstream.backlog and not self.backlog and not self.closed:
                self._receive(upstream.take())
            if upstream.backlog or self.closed:
                return
            if upstream.eof and not self.eof:
                self._receive(b"")
                self.eof = True
        except h11.ProtocolError:
            return self._fail(502, f"The target {self._target} hung up, or gave no valid HTTP response.")
        if upstream.closed and self._client.our_state is h11.SEND_RESPONSE:
            self._fail(502, str(upstream.error) if upstream.cut else f"{self._target} has gone.")
        elif upstream.closed:
            self.closed, self.cut, self.was_reset = True, upstream.cut, upstream.was_reset

    def _receive(self, data: bytes) -> None:
        """Pass on a piece of the response, or the target's EOF if it is empty. What follows the response is dropped."""
        if self._client.our_state is h11.SWITCHED_PROTOCOL:
            return self._to_client(data)
        if self._is_answered:
            return None
        self._server.receive_data(data)
        is_modern = self._client.their_http_version == b"1.1"
        while not self._is_answered and (event := self._server.next_event()) is not h11.NEED_DATA:
            if event is h11.PAUSED:  # The server has switched protocols.
                self._to_client(self._server.trailing_data[0])
                break
            if isinstance(event, h11.Response):
                event = h11.Response(status_code=event.status_code, reason=event.reason, headers=onward_headers(event))
            elif isinstance(event, h11.InformationalResponse):
                if not is_modern and event.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
                    continue
                event = h11.InformationalResponse(
                    status_code=event.status_code, reason=event.reason, headers=event.headers
                )
            elif not isinstance(event, h11.Data) and not (is_modern and isinstance(event, h11.EndOfMessage)):
                event = h11.EndOfMessage()  # HTTP/1.0 has no trailers.
            self._to_client(self._client.send(event))
        self._note_progress()

    @property
    def _is_answered(self) -> bool:
        return self._client.our_state in (h11.DONE, h11.MUST_CLOSE)

    def _note_progress(self) -> None:
        """Act on the end of a message, or on an upgrade."""
        if self._client.their_state is h11.SWITCHED_PROTOCOL:
            self._to_target(self._early)
            self._early = b""
        # Some clients give up their upload at an EOF, so that waits. But to HTTP/1.0 it may be what ends the response.
        is_uploading = self._client.their_state is h11.SEND_BODY and self._client.their_http_version == b"1.1"
        if self._is_answered and not is_uploading and not self.eof:
            self.eof = True
            self._tell_owner_soon()

    def _to_target(self, data: bytes | None) -> None:
        if data and self._upstream.accepts_data:
            self._upstream.write(data)

    def _to_client(self, data: bytes | None) -> None:
        if data:
            self.backlog.append(data)

    def _fail(self, status: int, cause: str) -> None:
        """End the exchange. Once a response has begun, only a reset can tell the client that something went wrong."""
        if self._client.our_state is h11.SEND_RESPONSE:
            self.backlog.append(error_response(status, cause))
            self.eof = True
        self.closed = True
        self._upstream.discard()
        self._tell_owner_soon()

    def _tell_owner_soon(self) -> None:
        asyncio.get_running_loop().call_soon(lambda: self.on_change())  # The owner may be calling us right now.
