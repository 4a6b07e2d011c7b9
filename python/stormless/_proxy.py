"""Finds the proxy for a request, and puts questions to it."""

import os
from contextlib import closing, suppress
from typing import NamedTuple

from . import _child
from ._connection import Connection, Headers, Unreachable, head_of
from ._errors import Error
from ._settings import Network, Settings

QUESTION_TIMEOUT = 3.0


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def _shared_address() -> str | None:
    text = os.environ.get("STORMLESS_PROXY", "").strip()
    if not text or text.startswith("unix:"):
        return text.replace("unix://", "unix:", 1) or None
    host, _, port = text.removeprefix("http://").removesuffix("/").rpartition(":")
    if not (port.isascii() and port.isdigit() and 0 < int(port) < 65536) or set(host) & set("/@ "):
        raise Error("STORMLESS_PROXY must be unix:PATH or HOST:PORT")
    return f"{host or '127.0.0.1'}:{port}"


class Proxy:
    """The proxy for one set of settings, as one process sees it."""

    def __init__(self, settings: Settings, network: Network, has_pauses: bool) -> None:
        self.address = _shared_address()
        """None until `start` has been called."""
        self.deadline_ms = None
        """The deadline that each request must carry, since the proxy was not started with it."""
        self._command = None
        self._idle: list[Connection] = []
        if self.address:
            settings.check_for_shared_proxy(network)
            self.deadline_ms = settings.deadline_ms
        else:
            self._command = settings.command(network, has_pauses)

    def start(self, unreachable: str | None = None) -> str:
        """Returns its address. A child is started if there is none, or if it is `unreachable`."""
        if self._command:
            self.address = _child.address_of(self._command, unreachable)
        assert self.address
        return self.address

    def connection(self) -> Connection:
        """An idle connection, or else a new one. Raises `Unreachable` if there is neither."""
        with suppress(IndexError):
            while not (connection := self._idle.pop()).is_usable():
                connection.close()
            return connection
        address = self.address or self.start()
        try:
            return Connection(address, self._idle)
        except Unreachable:
            return Connection(self.start(unreachable=address), self._idle)

    def ask(self, method: str, target: str, headers: Headers, body: bytes = b"") -> Reply:
        """Makes a request that the proxy answers itself. Raises one of `BROKEN` if it does not."""
        headers = [*headers, (b"host", b"stormless"), (b"content-length", b"%d" % len(body))]
        request, timeouts = head_of(method, target, headers) + body, (QUESTION_TIMEOUT,) * 2
        with closing(self.connection().exchange(method, [request], timeouts)) as response:
            lines = {name.lower(): value for name, value in response.headers}
            return Reply(response.status, lines, b"".join(response))

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


class Proxies:
    """The proxies of one transport or adapter."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._known: dict[tuple[Network, bool, int], Proxy] = {}

    def get(self, network: Network) -> Proxy:
        # This is read for each call, so that a test can set it after the client was made.
        has_pauses = os.environ.get("STORMLESS_PAUSES") != "off"
        key = network, has_pauses, os.getpid()
        if (proxy := self._known.get(key)) is None:
            if len(self._known) >= _child.MAX_CHILDREN:
                self._known = {}
            proxy = self._known[key] = Proxy(self._settings, network, has_pauses)
        return proxy

    def latest(self, default: Network) -> Proxy:
        """One that has been used, if any has. They all have the same journal."""
        return self.get(next((network for network, _, _ in reversed(list(self._known))), default))

    def close(self) -> None:
        for proxy in list(self._known.values()):
            proxy.close()
