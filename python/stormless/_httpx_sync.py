"""The blocking transport for httpx and httpx2."""

import functools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ._blocking import error_body, send
from ._connection import BROKEN, Headers, Response, Unreachable, framed
from ._httpx import BaseTransport, Exchange
from ._journal import JournalEntry

if TYPE_CHECKING:
    import httpx
    import httpx2
    from typing_extensions import Self

    class _Interface(httpx.BaseTransport, httpx2.BaseTransport): ...  # type: ignore[misc]
else:
    # Neither library is required, and neither checks a transport's class.
    _Interface = object


class Transport(BaseTransport, _Interface):
    """Sends the calls of an `httpx.Client` or an `httpx2.Client` through stormless."""

    def _configure(self, options: dict[str, Any]) -> None:
        super()._configure(options)
        limit = getattr(options.get("limits"), "max_connections", None)
        self._slots = threading.Semaphore(limit) if limit else None

    def handle_request(self, request: Any) -> Any:
        exchange, slots = Exchange(self, request), self._slots
        if slots and not slots.acquire(timeout=exchange.timeouts.get("pool")):
            raise exchange.call.not_sent(exchange.httpx.PoolTimeout("no connection is free"))
        try:
            response = _send(exchange, request)
        except BaseException:
            if slots:
                slots.release()
            raise

        def close() -> None:
            if slots and response.connection:
                slots.release()
            response.close()

        headers = _raw_headers(response)
        return exchange.httpx.Response(
            response.status,
            headers=headers,
            stream=exchange.library.body(_chunks(exchange, response, headers), close),
            extensions={"reason_phrase": response.reason.encode("latin-1")},
        )

    def wait_for(self, journal_id: str, timeout: float | None = None) -> JournalEntry:
        """Waits until a journal's entry has ended.

        Raises `UnknownOutcome` if it ends unknown, and `TimeoutError` after `timeout` seconds.
        """
        return self._wait(journal_id, timeout).block()

    def close(self) -> None:
        """Closes the connections. The proxy runs on for the process's other clients."""
        self._proxies.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object, **__: object) -> None:
        self.close()


def _send(exchange: Exchange, request: Any) -> Response:
    call, limits = exchange.call, exchange.timeouts
    try:
        body = request.stream if exchange.body is None else exchange.body
        parts = framed(exchange.head, body, exchange.headers)
    except ValueError as error:
        raise exchange.httpx.LocalProtocolError(str(error)) from None
    timeouts = limits.get("write"), exchange.patience, limits.get("read")
    native = functools.partial(_native, exchange)
    response = send(call, exchange.proxy, (request.method, parts), timeouts, native)
    if (body := error_body(call, response)) is not None:
        raise exchange.error_for(response.status, _raw_headers(response), body)
    return response


def _raw_headers(response: Response) -> Headers:
    return [(name.encode(), value.encode("latin-1")) for name, value in response.headers]


def _chunks(exchange: Exchange, response: Response, headers: object) -> Iterator[bytes]:
    try:
        yield from response
    except BROKEN as error:
        head = exchange.response(response.status, headers)
        raise exchange.call.after_break(_native(exchange, error), head)


def _native(exchange: Exchange, error: Exception) -> Any:
    if isinstance(error, Unreachable):
        return exchange.httpx.ConnectError(str(error))
    is_timeout = isinstance(error, TimeoutError)
    return (exchange.httpx.ReadTimeout if is_timeout else exchange.httpx.ReadError)(str(error))
