"""A blocking connection to the proxy.

It does less than the HTTP clients' own connections, and so saves about the time that the proxy
takes.
"""

import http.client
import itertools
import re
import select
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

CONNECT_TIMEOUT = 10.0
# The proxy closes an idle connection much later than this, and so never under a new request.
MAX_IDLE = 30.0
READ_SIZE = 64 << 10
TOKEN = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-zA-Z]+")
LINE_BREAK = re.compile(rb"[\r\n\0\f\v]")
WRONG_LENGTH = "the body does not have the length of its Content-Length"

Headers = list[tuple[bytes, bytes]]
BROKEN = OSError, http.client.HTTPException


class Unreachable(OSError):
    """There is no connection to the proxy, so nothing was sent."""


def connect(address: str) -> socket.socket:
    """Opens a connection to `unix:PATH` or `HOST:PORT`."""
    try:
        if address.startswith("unix:"):
            opened = socket.socket(socket.AF_UNIX)
            try:
                opened.settimeout(CONNECT_TIMEOUT)
                opened.connect(address.removeprefix("unix:"))
            except BaseException:
                opened.close()
                raise
            return opened
        host, _, port = address.rpartition(":")
        opened = socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return opened
    except OSError as error:
        raise Unreachable(f"cannot connect to the stormless proxy: {error}") from error


def head_of(method: str, target: str, headers: Headers) -> bytes:
    """A request's line and headers. Raises ValueError if any part could pass for another."""
    lines = [f"{method} {target} HTTP/1.1".encode(), *map(b": ".join, headers)]
    names = [method.encode(), *(name for name, _ in headers)]
    is_padded = any(value != value.strip() for _, value in headers)
    if (
        " " in target
        or is_padded
        or not all(map(TOKEN.fullmatch, names))
        or LINE_BREAK.search(b"".join(lines))
    ):
        raise ValueError(
            "the method, the URL or a header has a character or a space that is not allowed"
        )
    return b"\r\n".join(lines) + b"\r\n\r\n"


def framed(
    head: bytes, body: bytes | Iterable[bytes], headers: Mapping[str, str]
) -> Iterable[bytes]:
    """The parts of a request. A whole body of the wrong length raises ValueError at once."""
    if "transfer-encoding" in headers:
        return _chunked(head, [body] if isinstance(body, bytes) else body)
    length = int(headers.get("content-length", 0))
    if not isinstance(body, bytes):
        return _counted(head, body, length)
    if len(body) != length:
        raise ValueError(WRONG_LENGTH)
    return [head + body] if length <= READ_SIZE else [head, body]


def _chunked(head: bytes, chunks: Iterable[bytes]) -> Iterator[bytes]:
    yield head
    for chunk in filter(None, chunks):
        yield b"%x\r\n%s\r\n" % (len(chunk), chunk)
    yield b"0\r\n\r\n"


def _counted(head: bytes, chunks: Iterable[bytes], length: int) -> Iterator[bytes]:
    # The part that completes the request waits until the body has ended, or a body that is too long
    # would be applied cut short.
    last = b""
    for part in itertools.chain([head], chunks):
        length -= 0 if part is head else len(part)
        if length < 0:
            break
        if length:
            yield part
        else:
            last += part
    if length:
        raise OSError(WRONG_LENGTH)
    yield last


class Connection:
    """Carries one exchange at a time, and goes back into `idle` when that is complete."""

    def __init__(self, address: str, idle: list["Connection"]) -> None:
        self._socket, self._idle = connect(address), idle
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._last_used = 0.0

    def is_usable(self) -> bool:
        # An idle connection becomes readable only when the proxy closes it.
        return time.monotonic() - self._last_used < MAX_IDLE and not self._poll.poll(0)

    def exchange(
        self, method: str, parts: Iterable[bytes], timeouts: tuple[float | None, float | None]
    ) -> "Response":
        """Sends the `parts` of a request, and reads the response's head. The `timeouts` are for
        each write and each read."""
        try:
            self.set_timeout(timeouts[0])
            is_sent = all(map(self._send, parts))
            self.set_timeout(timeouts[1])
            return Response(self, self._socket, method, is_sent)
        except BaseException:
            self.close()
            raise

    def _send(self, part: bytes) -> bool:
        # The proxy may have answered and hung up without waiting for the rest.
        with suppress(ConnectionError):
            unsent = memoryview(part)
            while unsent:
                unsent = unsent[self._socket.send(unsent) :]
            return True
        return False

    def set_timeout(self, seconds: float | None) -> None:
        if seconds != self._socket.gettimeout():
            self._socket.settimeout(seconds)

    def release(self) -> None:
        self._last_used = time.monotonic()
        self._idle.append(self)

    def close(self) -> None:
        self._socket.close()


class Response:
    """Iterating gives the body as it arrives. It must be closed."""

    def __init__(
        self, connection: Connection, opened: socket.socket, method: str, is_sent: bool
    ) -> None:
        self.connection: Connection | None = connection
        self.parser = parser = http.client.HTTPResponse(opened, method=method)
        try:
            parser.begin()
        except BaseException:
            parser.close()
            raise
        self.status, self.reason = parser.status, parser.reason
        self.headers = list(parser.headers.raw_items())
        self._may_reuse, self.has_ended = is_sent and not parser.will_close, False

    def __iter__(self) -> Iterator[bytes]:
        while chunk := self.parser.read1(READ_SIZE):
            yield chunk
        if self.parser.length:
            raise http.client.IncompleteRead(b"", self.parser.length)
        self.has_ended = True

    def close(self) -> None:
        connection, self.connection = self.connection, None
        self.parser.close()
        if connection and self._may_reuse and self.has_ended:
            connection.release()
        elif connection:
            connection.close()
