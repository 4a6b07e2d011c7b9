"""HTTP retries without duplicate writes or retry storms, for httpx, httpx2 and requests.

    client = httpx.Client(transport=stormless.Transport())

Each call goes through a `stormless proxy`, which makes every retry decision. A write that may or
may not have happened raises `UnknownOutcome`.
"""

from typing import TYPE_CHECKING

from ._errors import Error, UnknownOutcome
from ._httpx_async import AsyncTransport
from ._httpx_sync import Transport
from ._journal import JournalEntry

if TYPE_CHECKING:
    from ._requests import Adapter as Adapter
else:

    def __getattr__(name: str) -> type:
        # Only a program that uses the adapter needs requests.
        if name == "Adapter":
            from ._requests import Adapter

            return Adapter
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["AsyncTransport", "Error", "JournalEntry", "Transport", "UnknownOutcome"]
