"""httpx and httpx2, which have the same interface and different classes."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

NAMES = ("httpx", "httpx2")
# A client that is given a transport drops these, except `proxy`, for which it drops the transport.
CLIENT_SETTINGS = ("verify", "cert", "proxy", "trust_env", "limits")

Result = TypeVar("Result")
Explain = Callable[[Exception], Exception]


class Library:
    """One of the two, with the classes that this package derives from it."""

    def __init__(self, module: ModuleType) -> None:
        self.module: Any = module
        self.broken: type[Exception] = module.TransportError
        broken = self.broken

        class Body(module.SyncByteStream):  # type: ignore[name-defined,misc]
            def __init__(self, stream: Any, explain: Explain) -> None:
                self._stream, self._explain = stream, explain

            def __iter__(self) -> Iterator[bytes]:
                try:
                    yield from self._stream
                except broken as error:
                    raise self._explain(error)

            def close(self) -> None:
                self._stream.close()

        class AsyncBody(module.AsyncByteStream):  # type: ignore[name-defined,misc]
            def __init__(self, stream: Any, explain: Explain) -> None:
                self._stream, self._explain = stream, explain

            async def __aiter__(self) -> AsyncIterator[bytes]:
                try:
                    async for chunk in self._stream:
                        yield chunk
                except broken as error:
                    raise await in_thread(self._explain, error)

            async def aclose(self) -> None:
                await self._stream.aclose()

        self.body: Callable[[Any, Explain], Any] = Body
        self.async_body: Callable[[Any, Explain], Any] = AsyncBody
        for client in module.Client, module.AsyncClient:
            client.__init__ = _passing_settings_on(client.__init__)
        # This imports its connection pool, which would otherwise slow the first call down.
        module.HTTPTransport(verify=False).close()


class TakesClientSettings:
    def _with_client_settings(self, given: dict[str, Any]) -> "TakesClientSettings":
        raise NotImplementedError


def _passing_settings_on(construct: Callable[..., None]) -> Callable[..., None]:
    """Makes a client hand its TLS and proxy settings to our transport, which could not see them in
    any other way. A client with any other transport is built as before."""

    @functools.wraps(construct)
    def __init__(client: object, *arguments: object, **keywords: object) -> None:
        transport = keywords.get("transport")
        if isinstance(transport, TakesClientSettings):
            given = {name: keywords[name] for name in CLIENT_SETTINGS if name in keywords}
            keywords["transport"] = transport._with_client_settings(given)
            keywords.pop("proxy", None)
        construct(client, *arguments, **keywords)

    return __init__


@functools.cache
def _library(name: str) -> Library:
    return Library(importlib.import_module(name))


def load_libraries() -> None:
    """Prepares each one that is installed, before any client is given a transport."""
    for name in NAMES:
        if name in sys.modules or importlib.util.find_spec(name):
            _library(name)


@functools.cache
def library_of(request_class: type) -> Library:
    packages = (base.__module__.partition(".")[0] for base in request_class.__mro__)
    return _library(next(name for name in packages if name in NAMES))


async def in_thread(work: Callable[..., Result], *arguments: object) -> Result:
    # Both libraries depend on anyio, which works under asyncio and trio.
    import anyio.to_thread

    return await anyio.to_thread.run_sync(work, *arguments)
