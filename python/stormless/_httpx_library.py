"""httpx and httpx2, which have the same interface and different classes."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from types import ModuleType
from typing import Any
from urllib.request import getproxies

from ._errors import Error

NAMES = ("httpx", "httpx2")
# A client that is given a transport drops these, except `proxy`, for which it drops the transport.
CLIENT_SETTINGS = ("verify", "cert", "proxy", "trust_env", "limits")


class Library:
    """One of the two, with the classes that this package derives from it."""

    def __init__(self, module: ModuleType) -> None:
        self.module: Any = module

        class Body(module.SyncByteStream):  # type: ignore[name-defined,misc]
            def __init__(self, chunks: Iterator[bytes], close: Callable[[], None]) -> None:
                self._chunks, self.close = chunks, close

            def __iter__(self) -> Iterator[bytes]:
                return self._chunks

        class AsyncBody(module.AsyncByteStream):  # type: ignore[name-defined,misc]
            def __init__(self, chunks: AsyncIterator[bytes], aclose: object) -> None:
                self._chunks, self.aclose = chunks, aclose

            def __aiter__(self) -> AsyncIterator[bytes]:
                return self._chunks

        self.body: Callable[..., Any] = Body
        self.async_body: Callable[..., Any] = AsyncBody
        for client in module.Client, module.AsyncClient:
            client.__init__ = _passing_settings_on(client.__init__)


class TakesClientSettings:
    def _with_client_settings(self, given: dict[str, Any]) -> "TakesClientSettings":
        raise NotImplementedError


def _passing_settings_on(construct: Callable[..., None]) -> Callable[..., None]:
    """Makes a client hand its TLS and proxy settings to our transport, which could not see them in
    any other way. A client with any other transport is built as before."""

    @functools.wraps(construct)
    def __init__(client: object, *arguments: object, **keywords: Any) -> None:
        transport, mounts = keywords.get("transport"), keywords.get("mounts") or {}
        if any(isinstance(it, TakesClientSettings) for it in [transport, *mounts.values()]):
            _pass_on(keywords)
        construct(client, *arguments, **keywords)

    return __init__


def _pass_on(keywords: dict[str, Any]) -> None:
    given = {name: keywords[name] for name in CLIENT_SETTINGS if name in keywords}

    def configured(it: object) -> object:
        return it._with_client_settings(given) if isinstance(it, TakesClientSettings) else it

    transport = keywords.get("transport")
    if isinstance(transport, TakesClientSettings):
        keywords.pop("proxy", None)
    # The client adds mounts for these, even for NO_PROXY alone, and those would win over ours.
    reads_environment = transport is None and keywords.get("trust_env", True)
    has_variables = reads_environment and getproxies().keys() & {"http", "https", "all", "no"}
    if has_variables or keywords.get("proxy") or keywords.get("proxies"):
        raise Error(
            "the client's proxy settings, or variables such as NO_PROXY, would send calls around "
            "stormless; give its transport as `transport`, with `proxy` if you need one"
        )
    keywords["transport"] = configured(transport)
    if mounts := keywords.get("mounts"):
        keywords["mounts"] = {pattern: configured(it) for pattern, it in mounts.items()}


@functools.cache
def _library(name: str) -> Library:
    return Library(importlib.import_module(name))


def load_libraries() -> list[Library]:
    """Prepares each one that is installed, before any client is given a transport."""
    return [_library(it) for it in NAMES if it in sys.modules or importlib.util.find_spec(it)]


@functools.cache
def library_of(request_class: type) -> Library:
    packages = (base.__module__.partition(".")[0] for base in request_class.__mro__)
    return _library(next(name for name in packages if name in NAMES))
