"""The transports for httpx and httpx2."""

import copy
import functools
import urllib.request
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ._call import MAX_ERROR_BODY, Call, Failed
from ._errors import Error
from ._httpx_library import Library, TakesClientSettings, in_thread, library_of, load_libraries
from ._journal import JournalEntry, Wait
from ._proxy import Proxies, Proxy
from ._settings import OTHER_HOST, PROXY_FOR_HTTP, Cert, Network, Settings, StrPath

if TYPE_CHECKING:
    import httpx
    import httpx2
    from typing_extensions import Self

    class _Sync(httpx.BaseTransport, httpx2.BaseTransport): ...  # type: ignore[misc]

    class _Async(httpx.AsyncBaseTransport, httpx2.AsyncBaseTransport): ...  # type: ignore[misc]
else:
    # Neither library is required, and neither checks a transport's class.
    _Sync = _Async = object


class _Base(TakesClientSettings):
    _pool_class: str

    def __init__(
        self,
        *,
        config: StrPath | None = None,
        preset: str | None = None,
        deadline: float | timedelta | None = None,
        journal: StrPath | None = None,
        verify: bool | StrPath = True,
        cert: Cert = None,
        proxy: str | None = None,
        trust_env: bool = True,
    ) -> None:
        """
        Args:
            config: The configuration file. Default: ./stormless.toml, if there is one.
            preset: The preset for every URL that the file does not cover. Use such a transport for
                that one API, since a preset may declare POSTs safe to repeat.
            deadline: The seconds for a whole call, with its retries. Default: 30.
            journal: "sqlite:PATH" or "postgres://...", or a `Path` for SQLite.
            verify, cert, proxy, trust_env: As for the client, which may be given them instead.
        """
        load_libraries()
        self._proxies = Proxies(Settings(config, preset, deadline, journal))
        self._configure({"verify": verify, "cert": cert, "proxy": proxy, "trust_env": trust_env})

    def _configure(self, options: dict[str, Any]) -> None:
        self._options = options
        proxy = options["proxy"]
        if not isinstance(proxy, str | None):
            raise Error("give `proxy` as a string, with any user and password in it")
        self._network = Network.of(options["verify"], options["cert"], proxy, options["trust_env"])
        self._network_for = functools.lru_cache(256)(functools.partial(_network_for, self._network))
        self._pools: dict[tuple[Library, Proxy], tuple[str, Any, Any]] = {}

    def _with_client_settings(self, given: dict[str, Any]) -> "Self":
        defaults = {"verify": True, "trust_env": True}
        changed = {name: value for name, value in given.items() if value is not defaults.get(name)}
        if not changed:
            return self
        other = copy.copy(self)
        other._configure(self._options | changed)
        return other

    def _proxy_for(self, library: Library, request: Any) -> Proxy:
        url = request.url
        if url.scheme not in ("http", "https"):
            raise library.module.UnsupportedProtocol("the URL must start with http:// or https://")
        host = url.netloc.decode()
        if request.headers.get("host", host) != host or "sni_hostname" in request.extensions:
            raise Error(OTHER_HOST)
        return self._proxies.get(self._network_for(url.scheme, host))

    def _pool(self, library: Library, proxy: Proxy, address: str) -> tuple[str, Any, Any]:
        """The address, the connections to it, and the URL that leads there."""
        known = self._pools.get((library, proxy))
        if known and known[0] == address:
            return known
        path = address.removeprefix("unix:") if address.startswith("unix:") else None
        limits = {"limits": self._options["limits"]} if "limits" in self._options else {}
        # These connections are local and have no TLS, so they need no certificates loaded.
        pool = getattr(library.module, self._pool_class)(uds=path, verify=False, **limits)
        url = library.module.URL("http://stormless" if path else f"http://{address}")
        self._pools[library, proxy] = known = address, pool, url
        return known

    def _wait(self, journal_id: str, timeout: float | None) -> Wait:
        return Wait(self._proxies.latest(self._network), journal_id, timeout)

    def _take_pools(self) -> list[Any]:
        pools, self._pools = self._pools, {}
        return [pool for _, pool, _ in pools.values()]


def _network_for(network: Network, scheme: str, host: str) -> Network:
    proxy = network.https_proxy
    if not proxy and network.trusts_environment:
        named = urllib.request.getproxies()
        proxy = named.get(scheme) or named.get("all")
        if proxy and urllib.request.proxy_bypass(host):
            proxy = None
    if proxy and scheme == "http":
        raise Error(PROXY_FOR_HTTP)
    return network.through(proxy)


class _Exchange:
    """The steps of a call that are the same with and without `await`."""

    def __init__(self, library: Library, proxy: Proxy, request: Any) -> None:
        self._httpx, self._request = library.module, request
        url = request.url
        self._target = b"%s://%s%s" % (url.raw_scheme, url.netloc, url.raw_path)
        body = request.read() if isinstance(request.stream, self._httpx.ByteStream) else None
        self.call = Call(proxy, request.method, self._target.decode(), request.headers, body)
        self._timeouts = dict(request.extensions.get("timeout") or {})
        self._read_timeout = self._timeouts.get("read")
        self._timeouts["read"] = self.call.pass_on_timeouts(
            self._timeouts.get("connect"), self._read_timeout
        )
        self.unreachable = self._httpx.ConnectError, self._httpx.ConnectTimeout

    def request_to(self, url: object) -> object:
        request = self._request
        added = [(name.encode(), value.encode()) for name, value in self.call.added.items()]
        return self._httpx.Request(
            request.method,
            url,
            headers=request.headers.raw + added,
            stream=request.stream,
            extensions={**request.extensions, "target": self._target, "timeout": self._timeouts},
        )

    def has_error(self, response: Any) -> bool:
        # The pool reads this again for the body.
        self._timeouts["read"] = self._read_timeout
        return self.call.has_error(response.status_code, response.headers)

    def error_for(self, response: Any, body: bytes) -> Exception:
        kept = self._httpx.Response(
            response.status_code,
            headers=response.headers,
            stream=self._httpx.ByteStream(body),
            request=self._request,
        )
        try:
            kept.read()
        except self._httpx.DecodingError:
            pass
        error = self.call.error(kept, body)
        if isinstance(error, Failed):
            native = self._httpx.ReadTimeout if error.is_timeout else self._httpx.ConnectError
            error = native(str(error))
        return error

    def explain(self, error: Exception) -> Exception:
        """The exception for an `error` before the response's head."""
        if isinstance(error, self.unreachable):
            error = self._httpx.ConnectError(f"cannot connect to the stormless proxy: {error}")
            return self.call.not_sent(error)
        # A bad header is noticed before anything is sent, and a body of the wrong length after.
        is_bad_head = isinstance(error, self._httpx.LocalProtocolError) and (
            "declared Content-Length" not in str(error)
        )
        if is_bad_head or isinstance(error, self._httpx.PoolTimeout | Error):
            return self.call.not_sent(error)
        return self.call.after_break(error)

    def body_errors(self, response: Any) -> Any:
        """Explains an error in the body of `response`, without keeping the response alive."""
        status, headers = response.status_code, response.headers
        return lambda error: self.call.after_break(
            error, self._httpx.Response(status, headers=headers, request=self._request)
        )


class Transport(_Base, _Sync):
    """Sends the calls of an `httpx.Client` or an `httpx2.Client` through stormless."""

    _pool_class = "HTTPTransport"

    def handle_request(self, request: Any) -> Any:
        library = library_of(request.__class__)
        proxy = self._proxy_for(library, request)
        exchange = _Exchange(library, proxy, request)
        try:
            address, pool, url = self._pool(library, proxy, proxy.address or proxy.start())
            try:
                response = pool.handle_request(exchange.request_to(url))
            except exchange.unreachable:
                _, pool, url = self._pool(library, proxy, proxy.start(unreachable=address))
                response = pool.handle_request(exchange.request_to(url))
        except (library.broken, Error) as error:
            raise exchange.explain(error)
        if not exchange.has_error(response):
            response.stream = library.body(response.stream, exchange.body_errors(response))
            return response
        body = bytearray()
        try:
            for chunk in response.stream:
                body += chunk
                if len(body) > MAX_ERROR_BODY:
                    break
        except library.broken:
            pass
        finally:
            response.stream.close()
        raise exchange.error_for(response, bytes(body))

    def wait_for(self, journal_id: str, timeout: float | None = None) -> JournalEntry:
        """Waits until a journal's entry has ended.

        Raises `UnknownOutcome` if it ends unknown, and `TimeoutError` after `timeout` seconds.
        """
        return self._wait(journal_id, timeout).block()

    def close(self) -> None:
        """Closes the connections. The proxy runs on for the process's other clients."""
        for pool in self._take_pools():
            pool.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object, **__: object) -> None:
        self.close()


class AsyncTransport(_Base, _Async):
    """Sends the calls of an `httpx.AsyncClient` or an `httpx2.AsyncClient` through stormless."""

    _pool_class = "AsyncHTTPTransport"

    async def handle_async_request(self, request: Any) -> Any:
        library = library_of(request.__class__)
        proxy = self._proxy_for(library, request)
        exchange = _Exchange(library, proxy, request)
        try:
            address = proxy.address or await in_thread(proxy.start)
            _, pool, url = self._pool(library, proxy, address)
            try:
                response = await pool.handle_async_request(exchange.request_to(url))
            except exchange.unreachable:
                _, pool, url = self._pool(library, proxy, await in_thread(proxy.start, address))
                response = await pool.handle_async_request(exchange.request_to(url))
        except (library.broken, Error) as error:
            raise await in_thread(exchange.explain, error)
        if not exchange.has_error(response):
            response.stream = library.async_body(response.stream, exchange.body_errors(response))
            return response
        body = bytearray()
        try:
            async for chunk in response.stream:
                body += chunk
                if len(body) > MAX_ERROR_BODY:
                    break
        except library.broken:
            pass
        finally:
            await response.stream.aclose()
        raise await in_thread(exchange.error_for, response, bytes(body))

    async def wait_for(self, journal_id: str, timeout: float | None = None) -> JournalEntry:
        """Waits until a journal's entry has ended.

        Raises `UnknownOutcome` if it ends unknown, and `TimeoutError` after `timeout` seconds.
        """
        import anyio

        wait = self._wait(journal_id, timeout)
        while (entry := await in_thread(wait.poll)) is None:
            await anyio.sleep(wait.next_pause())
        return entry

    async def aclose(self) -> None:
        """Closes the connections. The proxy runs on for the process's other clients."""
        for pool in self._take_pools():
            await pool.aclose()

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *_: object, **__: object) -> None:
        await self.aclose()
