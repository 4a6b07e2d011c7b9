"""The async transport for httpx and httpx2."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from ._call import MAX_ERROR_BODY
from ._connection import WRONG_LENGTH
from ._errors import Error
from ._httpx import BaseTransport, Exchange, lowered
from ._httpx_library import Library, load_libraries
from ._journal import JournalEntry
from ._proxy import Proxy

if TYPE_CHECKING:
    import httpx
    import httpx2
    from typing_extensions import Self

    class _Interface(httpx.AsyncBaseTransport, httpx2.AsyncBaseTransport): ...  # type: ignore[misc]
else:
    # Neither library is required, and neither checks a transport's class.
    _Interface = object

Result = TypeVar("Result")


class AsyncTransport(BaseTransport, _Interface):
    """Sends the calls of an `httpx.AsyncClient` or an `httpx2.AsyncClient` through stormless."""

    def _configure(self, options: dict[str, Any]) -> None:
        super()._configure(options)
        self._pools: dict[tuple[Library, Proxy], tuple[str, Any, Any]] = {}
        # A first pool imports many modules, which must not hold up the event loop in a call.
        for library in load_libraries():
            library.module.AsyncHTTPTransport(verify=False)

    def _pool(self, exchange: Exchange, address: str) -> tuple[str, Any, Any]:
        """The address, the connections to it, and the URL that leads there."""
        known = self._pools.get((exchange.library, exchange.proxy))
        if known and known[0] == address:
            return known
        path = address.removeprefix("unix:") if address.startswith("unix:") else None
        limits = {"limits": self._options["limits"]} if "limits" in self._options else {}
        # These connections have no TLS, so they need no certificates loaded.
        pool = exchange.httpx.AsyncHTTPTransport(uds=path, verify=False, **limits)
        url = exchange.httpx.URL("http://stormless" if path else f"http://{address}")
        self._pools[exchange.library, exchange.proxy] = known = address, pool, url
        return known

    async def _send(self, exchange: Exchange, request: Any, upload: "_Upload", address: str) -> Any:
        _, pool, url = self._pool(exchange, address)
        timeouts = {**exchange.timeouts, "read": exchange.patience}
        extensions = {**request.extensions, "target": exchange.target.encode(), "timeout": timeouts}
        response = await pool.handle_async_request(
            exchange.httpx.Request(
                request.method,
                url,
                headers=exchange.raw_headers,
                stream=exchange.library.async_body(upload.chunks(), None),
                extensions=extensions,
            )
        )
        # The pool reads this again for the body.
        timeouts["read"] = exchange.timeouts.get("read")
        return response

    async def handle_async_request(self, request: Any) -> Any:
        exchange = Exchange(self, request)
        httpx, proxy = exchange.httpx, exchange.proxy
        upload = _Upload(request.stream, exchange.headers.get("content-length", ""))
        try:
            address = proxy.address or await _in_thread(proxy.start)
            try:
                response = await self._send(exchange, request, upload, address)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if upload.has_begun:
                    raise
                address = await _in_thread(proxy.start, address)
                response = await self._send(exchange, request, upload, address)
        except Exception as error:
            raise await _in_thread(_explain, exchange, upload, error)
        status, headers, stream = response.status_code, response.headers, response.stream
        if not exchange.call.has_error(status, lowered(headers.raw)):
            chunks = _chunks(exchange, stream, status, headers)
            response.stream = exchange.library.async_body(chunks, stream.aclose)
            return response
        body = bytearray()
        try:
            with suppress(httpx.TransportError):
                async for chunk in stream:
                    body += chunk
                    if len(body) > MAX_ERROR_BODY:
                        break
        finally:
            await stream.aclose()
        raise await _in_thread(exchange.error_for, status, headers, bytes(body))

    async def wait_for(self, journal_id: str, timeout: float | None = None) -> JournalEntry:
        """Waits until a journal's entry has ended.

        Raises `UnknownOutcome` if it ends unknown, and `TimeoutError` after `timeout` seconds.
        """
        import anyio

        wait = self._wait(journal_id, timeout)
        while (entry := await _in_thread(wait.poll)) is None:
            await anyio.sleep(wait.next_pause())
        return entry

    async def aclose(self) -> None:
        """Closes the connections. The proxy runs on for the process's other clients."""
        self._proxies.close()
        pools, self._pools = self._pools, {}
        for _, pool, _ in pools.values():
            await pool.aclose()

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *_: object, **__: object) -> None:
        await self.aclose()


class _Upload:
    """A request's body. It can raise any of httpx's exceptions itself, as when it is a download, so
    an exception's type shows that nothing was sent only if the body has not begun."""

    def __init__(self, stream: AsyncIterator[bytes], length: str) -> None:
        self._stream, self.has_begun = stream, False
        self._length = int(length) if length.isdecimal() else math.inf

    async def chunks(self) -> AsyncIterator[bytes]:
        self.has_begun = True
        # The chunk that completes the request waits until the body has ended, or a body that is too
        # long would be applied cut short.
        left, last = self._length, b""
        async for chunk in self._stream:
            left -= len(chunk)
            if left > 0:
                yield chunk
            elif left < 0:
                raise ValueError(WRONG_LENGTH)
            else:
                last += chunk
        if last:
            yield last


def _explain(exchange: Exchange, upload: _Upload, error: Exception) -> Exception:
    """The exception for an `error` before the response's head."""
    httpx = exchange.httpx
    if not upload.has_begun:
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            error = httpx.ConnectError(f"cannot connect to the stormless proxy: {error}")
        if isinstance(error, httpx.ConnectError | httpx.PoolTimeout | Error):
            return exchange.call.not_sent(error)
    return exchange.call.after_break(error)


async def _chunks(
    exchange: Exchange, stream: AsyncIterator[bytes], status: int, headers: object
) -> AsyncIterator[bytes]:
    try:
        async for chunk in stream:
            yield chunk
    except exchange.httpx.TransportError as error:
        head = exchange.response(status, headers)
        raise await _in_thread(exchange.call.after_break, error, head)


async def _in_thread(work: Callable[..., Result], *arguments: object) -> Result:
    # Both libraries depend on anyio, which works under asyncio and trio.
    import anyio.to_thread

    return await anyio.to_thread.run_sync(work, *arguments)
