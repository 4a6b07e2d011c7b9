"""Finds the proxy for a request, and puts questions to it."""

import http.client
import os
import socket
from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

from . import _child
from ._errors import Error
from ._settings import Network, Settings

QUESTION_TIMEOUT = 3.0


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def connect(address: str, timeout: float | None) -> socket.socket:
    """Opens a connection to `unix:PATH` or `HOST:PORT`."""
    if not address.startswith("unix:"):
        host, _, port = address.rpartition(":")
        return socket.create_connection((host.strip("[]"), int(port)), timeout)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(address.removeprefix("unix:"))
    except BaseException:
        connection.close()
        raise
    return connection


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

    def ask(
        self,
        method: str,
        target: str,
        headers: Iterable[tuple[bytes, bytes]] = (),
        body: bytes = b"",
    ) -> Reply:
        """Makes a request that the proxy answers itself. Raises OSError if it does not."""
        address = self.address or self.start()
        with closing(http.client.HTTPConnection("stormless")) as connection:
            try:
                connection.sock = connect(address, QUESTION_TIMEOUT)
            except OSError:
                connection.sock = connect(self.start(unreachable=address), QUESTION_TIMEOUT)
            try:
                connection.putrequest(method, target, skip_accept_encoding=True)
                for name, value in [*headers, (b"content-length", b"%d" % len(body))]:
                    connection.putheader(name.decode("latin-1"), value)
                connection.endheaders(body)
                response = connection.getresponse()
                lines = {name.lower(): value for name, value in response.getheaders()}
                return Reply(response.status, lines, response.read())
            except (http.client.HTTPException, ValueError):
                # Its message may quote the URL or a header.
                raise ConnectionError("the proxy gave no valid response") from None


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
