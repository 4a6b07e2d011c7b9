"""What a user can set, and the proxy's command that follows from it."""

import math
import os
from datetime import timedelta
from typing import NamedTuple, TypeAlias

from ._child import Command
from ._errors import Error

StrPath: TypeAlias = str | os.PathLike[str]
Cert: TypeAlias = StrPath | tuple[StrPath, StrPath] | None

PROXY_VARIABLES = ("HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy")
CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")

PROXY_FOR_HTTP = (
    "stormless sends no http:// URL through a forward proxy, since that would hide whether a "
    "write was sent; add the host to NO_PROXY, or use https"
)
OTHER_HOST = (
    "stormless takes the host's name from the URL alone; to connect elsewhere, give the "
    "upstream `addresses`"
)


class Network(NamedTuple):
    """A client's TLS and proxy settings for one request."""

    ca_path: str | None = None
    cert_files: tuple[str, ...] = ()
    https_proxy: str | None = None
    trusts_environment: bool = True

    @staticmethod
    def of(verify: object, cert: Cert, proxy: str | None, trust_env: bool = True) -> "Network":
        if verify is not True and not (verify and isinstance(verify, str | os.PathLike)):
            raise Error(
                "stormless always checks certificates, and cannot read an SSLContext; "
                "`verify` must be True, or the path of your CA certificates"
            )
        files = cert if isinstance(cert, tuple | list) else [cert]
        if len(files) > 2:
            raise Error("stormless cannot read a client key that has a password")
        # This would end up in the proxy's arguments, which any user can read.
        if any("-----" in str(it) for it in [verify, *files]):
            raise Error("`verify` and `cert` take the paths of files, not their contents")
        return Network(
            ca_path=os.path.abspath(verify) if isinstance(verify, str | os.PathLike) else None,
            cert_files=tuple(os.path.abspath(file) for file in files if file),
            trusts_environment=trust_env,
        ).through(proxy)

    def through(self, proxy: str | None) -> "Network":
        if not proxy:
            return self
        url = proxy if "://" in proxy else f"http://{proxy}"
        if not url.lower().startswith("http://"):
            raise Error("stormless can use a forward proxy only if its URL starts with http://")
        return self._replace(https_proxy=url)


class Settings:
    """The arguments that the transports and the adapter share."""

    def __init__(
        self,
        config: StrPath | None,
        preset: str | None,
        deadline: float | timedelta | None,
        journal: StrPath | None,
    ) -> None:
        seconds = deadline.total_seconds() if isinstance(deadline, timedelta) else deadline
        if seconds is not None and not (
            isinstance(seconds, int | float) and 0 < seconds < math.inf
        ):
            raise Error("`deadline` must be a number of seconds above 0, or a timedelta")
        self.deadline_ms = None if seconds is None else math.ceil(seconds * 1000)
        self._config = None if config is None else os.fspath(config)
        self._preset = preset
        self._journal = f"sqlite:{journal}" if isinstance(journal, os.PathLike) else journal
        # Relative paths must mean the same when the proxy starts again.
        self._folder = os.getcwd()

    def check_for_shared_proxy(self, network: Network) -> None:
        """The proxy in STORMLESS_PROXY is already running, so it cannot be given any of these."""
        bundles = [os.environ.get(name) for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")]
        given = {
            "config": self._config,
            "preset": self._preset,
            "journal": self._journal,
            "verify": network.ca_path,
            "cert": network.cert_files,
            "proxy": network.https_proxy,
        }
        if names := [name for name, value in given.items() if value]:
            is_bundle = network.ca_path and network.ca_path in bundles
            raise Error(
                f"STORMLESS_PROXY is set, so `{names[0]}` would have no effect; "
                "configure that proxy instead"
                + (", and unset REQUESTS_CA_BUNDLE and CURL_CA_BUNDLE" if is_bundle else "")
            )

    def command(self, network: Network, has_pauses: bool) -> Command:
        dropped = PROXY_VARIABLES + (() if network.trusts_environment else CA_VARIABLES)
        environment = {name: value for name, value in os.environ.items() if name not in dropped}
        # These two may hold a password, and any user can read a process's arguments.
        if network.https_proxy:
            environment["HTTPS_PROXY"] = network.https_proxy
        if self._journal is not None:
            environment["STORMLESS_JOURNAL"] = self._journal
        flags = {
            "threads": "1",
            "caller-idle-timeout": "10m",
            "log-level": environment.get("STORMLESS_LOG") or "error",
            "config": self._config,
            "preset": self._preset,
            "deadline": self.deadline_ms and f"{self.deadline_ms}ms",
            **dict(zip(("client-cert", "client-key"), network.cert_files, strict=False)),
        }
        if network.ca_path and os.path.isdir(network.ca_path):
            environment.pop("SSL_CERT_FILE", None)
            environment["SSL_CERT_DIR"] = network.ca_path
        else:
            flags["ca-file"] = network.ca_path
        arguments = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        arguments += ["--any-origin"] if has_pauses else ["--any-origin", "--no-pauses"]
        try:
            config = os.path.join(self._folder, self._config or "stormless.toml")
            changed_at = os.stat(config).st_mtime_ns
        except OSError:
            changed_at = None
        return Command(tuple(arguments), frozenset(environment.items()), self._folder, changed_at)
