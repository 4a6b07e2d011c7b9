"""What the blocking and the async transport for httpx and httpx2 share."""

import copy
import functools
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.request import getproxies, proxy_bypass_environment  # type: ignore[attr-defined]

from ._call import Call, Failed, redirected_write
from ._connection import head_of
from ._errors import Error
from ._httpx_library import TakesClientSettings, library_of, load_libraries
from ._journal import Wait
from ._proxy import Proxies, Proxy
from ._settings import OTHER_HOST, PROXY_FOR_HTTP, Cert, Network, Settings, StrPath

if TYPE_CHECKING:
    from typing_extensions import Self


class BaseTransport(TakesClientSettings):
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

    def _with_client_settings(self, given: dict[str, Any]) -> "Self":
        defaults = {"verify": True, "trust_env": True}
        changed = {name: value for name, value in given.items() if value is not defaults.get(name)}
        if not changed:
            return self
        other = copy.copy(self)
        other._configure(self._options | changed)
        return other

    def _proxy_for(self, scheme: str, host: str) -> Proxy:
        return self._proxies.get(self._network_for(scheme, host))

    def _wait(self, journal_id: str, timeout: float | None) -> Wait:
        return Wait(self._proxies.latest(self._network), journal_id, timeout)


def _network_for(network: Network, scheme: str, host: str) -> Network:
    proxy = network.https_proxy
    if not proxy and network.trusts_environment:
        named = getproxies()
        proxy = named.get(scheme) or named.get("all")
        # httpx also takes an entry that has a scheme, and a `*` among others.
        exempt = [it.strip().removeprefix(f"{scheme}://") for it in named.get("no", "").split(",")]
        if proxy and ("*" in exempt or proxy_bypass_environment(host, {"no": ",".join(exempt)})):
            proxy = None
    if proxy and scheme == "http":
        raise Error(PROXY_FOR_HTTP)
    return network.through(proxy)


class Exchange:
    """One request of httpx, on its way to the proxy."""

    def __init__(self, transport: BaseTransport, request: Any) -> None:
        self.library = library_of(request.__class__)
        self.httpx, self._request = self.library.module, request
        url, self.raw_headers = request.url, request.headers.raw
        scheme, host = url.scheme, url.netloc.decode()
        self.headers = lowered(self.raw_headers)
        try:
            if scheme not in ("http", "https"):
                raise self.httpx.UnsupportedProtocol("the URL must start with http:// or https://")
            if self.headers.get("host", host) != host or "sni_hostname" in request.extensions:
                raise Error(OTHER_HOST)
            self.proxy = transport._proxy_for(scheme, host)
        except Exception as error:
            raise redirected_write(request.method, request.extensions) or error
        self.target = f"{scheme}://{host}{url.raw_path.decode()}"
        is_whole = isinstance(request.stream, self.httpx.ByteStream)
        self.body: bytes | None = request.read() if is_whole else None
        self.call = Call(
            self.proxy, request.method, self.target, self.headers, self.body, request.extensions
        )
        self.timeouts = request.extensions.get("timeout") or {}
        self.patience = self.call.pass_on_timeouts(*map(self.timeouts.get, ("connect", "read")))
        """How long to wait for the response's head."""
        self.raw_headers += [(name.encode(), it.encode()) for name, it in self.call.added.items()]
        try:
            self.head = head_of(request.method, self.target, self.raw_headers)
        except ValueError as error:
            raise self.httpx.LocalProtocolError(str(error)) from None

    def response(self, status: int, headers: object, body: bytes = b"") -> Any:
        """A response for an exception."""
        stream = self.httpx.ByteStream(body)
        response = self.httpx.Response(
            status, headers=headers, stream=stream, request=self._request
        )
        with suppress(self.httpx.DecodingError):
            response.read()
        return response

    def error_for(self, status: int, headers: object, body: bytes) -> Exception:
        """The exception for a response that has one. This may block."""
        error = self.call.error(self.response(status, headers, body), body)
        if isinstance(error, Failed):
            native = self.httpx.ReadTimeout if error.is_timeout else self.httpx.ConnectError
            error = native(str(error))
        return error


def lowered(raw_headers: list[tuple[bytes, bytes]]) -> dict[str, str]:
    """Looking a name up in this is many times quicker than in httpx's headers."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in raw_headers:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers
