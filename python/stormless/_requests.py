"""The adapter for requests."""

import functools
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import select_proxy
from urllib3.exceptions import HTTPError
from urllib3.util import SKIP_HEADER

from ._blocking import error_body, send
from ._call import Call, Failed, redirected_write
from ._connection import READ_SIZE, Response, framed, head_of
from ._errors import Error
from ._journal import JournalEntry, Wait
from ._proxy import Proxies
from ._settings import OTHER_HOST, PROXY_FOR_HTTP, Network, Settings, StrPath


class Adapter(HTTPAdapter):
    """Sends the calls of a `requests.Session` through stormless.

    Mount it on both "https://" and "http://". The arguments are those of `Transport`. The
    session's `verify`, `cert` and `proxies` apply.
    """

    def __init__(
        self,
        *,
        config: StrPath | None = None,
        preset: str | None = None,
        deadline: float | timedelta | None = None,
        journal: StrPath | None = None,
    ) -> None:
        super().__init__()
        self._set_up(Settings(config, preset, deadline, journal))

    def _set_up(self, settings: Settings) -> None:
        self._settings, self._proxies = settings, Proxies(settings)

    def __getstate__(self) -> dict[str, Any]:
        return {"settings": self._settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        HTTPAdapter.__init__(self)
        self._set_up(state["settings"])

    def send(
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> requests.Response:
        method, (url, scheme, host) = request.method or "GET", _split(request.url or "")
        lines = [(_text(name), _text(value)) for name, value in request.headers.items()]
        given = {name.lower(): value for name, value in lines}
        # A request of boto3 has no hooks.
        notes = getattr(request, "hooks", {})
        try:
            if given.get("host", host) != host:
                raise Error(OTHER_HOST)
            proxy = self._proxies.get(_network(url, scheme, verify, cert, proxies))
        except Error as error:
            raise redirected_write(method, notes) or error
        body = _body(request.body)
        call = Call(proxy, method, url, given, body if isinstance(body, bytes) else None, notes)
        connect_timeout, read_timeout = _timeouts(timeout)
        timeouts = (
            connect_timeout,
            call.pass_on_timeouts(connect_timeout, read_timeout),
            read_timeout,
        )

        implied = {"host": host, "accept-encoding": "identity"}
        if request.body is not None and "content-length" not in given:
            implied["transfer-encoding"] = "chunked"
        lines += [line for line in implied.items() if line[0] not in given]
        lines = [line for line in [*lines, *call.added.items()] if line[1] != SKIP_HEADER]
        try:
            head = head_of(
                method, url, [(a.encode(), b.rstrip(" \t").encode("latin-1")) for a, b in lines]
            )
            parts = framed(head, body, implied | given)
        except ValueError as error:
            raise requests.exceptions.InvalidHeader(str(error), request=request) from None
        response = send(call, proxy, (method, parts), timeouts, functools.partial(_native, request))
        if (content := error_body(call, response)) is not None:
            raise self._error_for(call, request, response, content)

        def explain(error: Exception) -> Exception:
            return call.after_break(error, self._kept(request, response, b""))

        return self.build_response(request, _Body(response, method, explain))

    def _kept(self, request: Any, response: Any, content: bytes) -> requests.Response:
        """A response for an exception."""
        raw = urllib3.HTTPResponse(
            io.BytesIO(content),
            response.headers,
            response.status,
            reason=response.reason,
            preload_content=False,
            enforce_content_length=False,
        )
        return self.build_response(request, raw)

    def _error_for(self, call: Call, request: Any, response: Response, content: bytes) -> Exception:
        error = call.error(self._kept(request, response, content), content)
        return _native(request, error) if isinstance(error, Failed) else error

    def wait_for(self, journal_id: str, timeout: float | None = None) -> JournalEntry:
        """Waits until a journal's entry has ended.

        Raises `UnknownOutcome` if it ends unknown, and `TimeoutError` after `timeout` seconds.
        """
        return Wait(self._proxies.latest(Network()), journal_id, timeout).block()

    def close(self) -> None:
        """Closes the connections. The proxy runs on for the process's other clients."""
        self._proxies.close()


def _split(url: str) -> tuple[str, str, str]:
    """The URL without its user, password and fragment; its scheme; and its host."""
    scheme, authority, path, query, _ = urlsplit(url)
    host = authority.rpartition("@")[2]
    return f"{scheme}://{host}{path}{'?' if query else ''}{query}", scheme, host


def _network(url: str, scheme: str, verify: object, cert: Any, proxies: Any) -> Network:
    proxy = select_proxy(url, proxies) if proxies else None
    if scheme == "https":
        return Network.of(verify, cert, proxy)
    if proxy:
        raise Error(PROXY_FOR_HTTP)
    return Network()


def _timeouts(timeout: Any) -> tuple[float | None, float | None]:
    """The limits for connecting and for reading."""
    if isinstance(timeout, urllib3.Timeout):
        limits = timeout.clone()
        limits.start_connect()
        timeout = limits.connect_timeout, limits.read_timeout
        return tuple(it if isinstance(it, int | float) else None for it in timeout)  # type: ignore[return-value]
    connect, read = timeout if isinstance(timeout, tuple) else (timeout, timeout)
    if timeout is not None:
        # This refuses the values that requests refuses.
        urllib3.Timeout(connect=connect, read=read)
    return connect, read


def _text(text: str | bytes) -> str:
    return text if isinstance(text, str) else text.decode("latin-1")


def _body(given: Any) -> bytes | Iterator[bytes]:
    """A body is text, a buffer, a file or an iterable."""
    if given is None or isinstance(given, str):
        return (given or "").encode()
    if hasattr(given, "read"):
        file = given
        given = iter(lambda: file.read(READ_SIZE) or None, None)
    with suppress(TypeError):
        return given if isinstance(given, bytes) else memoryview(given).tobytes()
    return (chunk.encode() if isinstance(chunk, str) else chunk for chunk in given)


def _native(request: object, error: Exception) -> Exception:
    is_timeout = error.is_timeout if isinstance(error, Failed) else isinstance(error, TimeoutError)
    native = requests.ReadTimeout if is_timeout else requests.ConnectionError
    return native(str(error), request=request)


class _Body(urllib3.HTTPResponse):
    """The `raw` of a response. urllib3 closes its `connection` if reading fails or is given up."""

    def __init__(
        self, response: Any, method: str, explain: Callable[[Exception], Exception]
    ) -> None:
        self._response, self._explain = response, explain
        super().__init__(
            response.parser,
            response.headers,
            response.status,
            version=11,
            reason=response.reason,
            preload_content=False,
            decode_content=False,
            original_response=response.parser,
            connection=response,
            enforce_content_length=True,
            request_method=method,
        )

    def release_conn(self) -> None:
        parser = self._response.parser
        self._response.has_ended = parser.isclosed() and not parser.length
        self._response.close()

    def read(self, *arguments: Any, **keywords: Any) -> bytes:
        try:
            return super().read(*arguments, **keywords)
        except HTTPError as error:
            raise self._explain(error)

    def read_chunked(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            yield from super().read_chunked(*arguments, **keywords)
        except HTTPError as error:
            raise self._explain(error)
