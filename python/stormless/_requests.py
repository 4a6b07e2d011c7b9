"""The adapter for requests."""

import functools
import io
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import select_proxy, urldefragauth
from urllib3.connection import HTTPConnection
from urllib3.exceptions import HTTPError, NewConnectionError, ReadTimeoutError

from ._call import MAX_ERROR_BODY, Call, Failed
from ._errors import Error
from ._journal import JournalEntry, Wait
from ._proxy import Proxies, Proxy, connect
from ._settings import OTHER_HOST, PROXY_FOR_HTTP, Network, Settings, StrPath

POOL_SIZE = 64
CONNECT_TIMEOUT = 10.0


class _Connection(HTTPConnection):
    def __init__(self, *arguments: Any, address: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._address = address

    def connect(self) -> None:
        try:
            self.sock = connect(self._address, CONNECT_TIMEOUT)
        except OSError as error:
            raise NewConnectionError(self, str(error)) from error
        self.sock.settimeout(self.timeout)
        if self.sock.family != socket.AF_UNIX:
            self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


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
        self._pools: dict[Proxy, tuple[str, _Pool]] = {}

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
        url, method = urldefragauth(request.url or ""), request.method or "GET"
        proxy = self._proxies.get(_network(request, url, verify, cert, proxies))
        body: Any = request.body.encode() if isinstance(request.body, str) else request.body
        whole = body or b"" if isinstance(body, bytes | None) else None
        given: Any = request.headers
        call = Call(proxy, method, url, given, whole)
        connect_timeout, read_timeout = _timeouts(timeout)
        patience = call.pass_on_timeouts(connect_timeout, read_timeout)
        headers = {**given, **call.added}

        def send_to(address: str) -> Any:
            return self._pool(proxy, address).urlopen(
                method,
                url,
                body=body,
                headers=headers,
                retries=False,
                redirect=False,
                assert_same_host=False,
                preload_content=False,
                decode_content=False,
                timeout=patience,
                chunked=body is not None and "Content-Length" not in request.headers,
            )

        try:
            address = proxy.address or proxy.start()
            try:
                raw = send_to(address)
            except NewConnectionError:
                raw = send_to(proxy.start(unreachable=address))
        except NewConnectionError as error:
            message = f"cannot connect to the stormless proxy: {error.__cause__}"
            raise call.not_sent(requests.ConnectionError(message, request=request)) from None
        except Error as error:
            raise call.not_sent(error) from None
        except (HTTPError, OSError) as error:
            is_timeout = isinstance(error, ReadTimeoutError)
            message = "no response in time" if is_timeout else "the stormless proxy hung up"
            raise call.after_break(_native(request, message, is_timeout))

        if raw.connection and raw.connection.sock:
            raw.connection.sock.settimeout(read_timeout)
        response = self.build_response(request, raw)
        if call.has_error(raw.status, response.headers):
            raise _error_for(call, response)
        _explain_body_errors(raw, functools.partial(call.after_break, response=response))
        return response

    def _pool(self, proxy: Proxy, address: str) -> _Pool:
        known = self._pools.get(proxy)
        if not known or known[0] != address:
            pool = _Pool("stormless", maxsize=POOL_SIZE, address=address)
            self._pools[proxy] = known = address, pool
        return known[1]

    def wait_for(self, journal_id: str, timeout: float | None = None) -> JournalEntry:
        """Waits until a journal's entry has ended.

        Raises `UnknownOutcome` if it ends unknown, and `TimeoutError` after `timeout` seconds.
        """
        return Wait(self._proxies.latest(Network()), journal_id, timeout).block()

    def close(self) -> None:
        """Closes the connections. The proxy runs on for the process's other clients."""
        pools, self._pools = self._pools, {}
        for _, pool in pools.values():
            pool.close()


def _network(
    request: requests.PreparedRequest, url: str, verify: object, cert: Any, proxies: Any
) -> Network:
    parts = urlsplit(url)
    if request.headers.get("host", parts.netloc) != parts.netloc:
        raise Error(OTHER_HOST)
    proxy = select_proxy(url, proxies) if proxies else None
    if parts.scheme == "https":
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
    # This refuses the values that requests refuses.
    urllib3.Timeout(connect=connect, read=read)
    return connect, read


def _native(request: object, message: str, is_timeout: bool) -> Exception:
    native = requests.ReadTimeout if is_timeout else requests.ConnectionError
    return native(message, request=request)


def _error_for(call: Call, response: requests.Response) -> Exception:
    raw = response.raw
    try:
        body = raw.read(MAX_ERROR_BODY, decode_content=True)
    except (HTTPError, OSError):
        body = b""
    finally:
        response.close()
    response.raw = io.BytesIO(body)
    error = call.error(response, body)
    if isinstance(error, Failed):
        return _native(response.request, str(error), error.is_timeout)
    return error


def _explain_body_errors(raw: Any, explain: Callable[[Exception], Exception]) -> None:
    read, read_chunked = raw.read, raw.read_chunked

    def explained_read(*arguments: Any, **keywords: Any) -> Any:
        try:
            return read(*arguments, **keywords)
        except HTTPError as error:
            raise explain(error)

    def explained_chunks(*arguments: Any, **keywords: Any) -> Iterator[bytes]:
        try:
            yield from read_chunked(*arguments, **keywords)
        except HTTPError as error:
            raise explain(error)

    raw.read, raw.read_chunked = explained_read, explained_chunks
