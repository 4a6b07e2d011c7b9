"""Makes a call over a blocking connection, for httpx and for requests."""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress

from ._call import MAX_ERROR_BODY, Call
from ._connection import BROKEN, Response, Unreachable
from ._errors import Error
from ._proxy import Proxy


def send(
    call: Call,
    proxy: Proxy,
    request: tuple[str, Iterable[bytes]],
    timeouts: tuple[float | None, float | None, float | None],
    native: Callable[[Exception], Exception],
) -> Response:
    """`request` is the method and the parts. The `timeouts` are for each write, for the response's
    head, and for each later read. `native` gives the client's own exception for an error."""
    try:
        connection = proxy.connection()
    except Unreachable as error:
        raise call.not_sent(native(error)) from None
    except Error as error:
        raise call.not_sent(error) from None
    try:
        response = connection.exchange(*request, timeouts[:2])
    except Exception as error:
        # The caller's own body may raise anything, after the upstream has got some of it.
        raise call.after_break(native(error) if isinstance(error, BROKEN) else error)
    connection.set_timeout(timeouts[2])
    return response


def error_body(call: Call, response: Response) -> bytes | None:
    """If `response` stands for an exception, closes it and returns the start of its body."""
    if not call.has_error(response.status, {name.lower(): it for name, it in response.headers}):
        return None
    body = bytearray()
    with closing(response), suppress(*BROKEN):
        for chunk in response:
            body += chunk
            if len(body) > MAX_ERROR_BODY:
                break
    return bytes(body)
