"""One call: what the proxy is told, and what its response or its silence means."""

import json
import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any
from urllib.parse import urlsplit

from . import _repeats
from ._connection import BROKEN
from ._errors import Error, UnknownOutcome
from ._proxy import Proxy

# The proxy ends a call at the client's timeout. The client waits this much longer for its verdict.
GRACE = 2.0
# A larger upload may take longer than the client's read timeout, and still be making progress.
MAX_SMALL_BODY = 1 << 20
# The response in an `UnknownOutcome` is read up to this size.
MAX_ERROR_BODY = 1 << 20
FRAMING = ("host", "content-length", "transfer-encoding", "trailer", "expect", "upgrade")
# The proxy's errors that stand for a network error of the client. The others are the caller's own.
NETWORK_ERRORS = (
    "upstream-failed",
    "upstream-timeout",
    "call-refused",
    "request-stalled",
    "journal-full",
    "journal-unavailable",
    "write-failed",
)


# A note under this name marks a request that follows a write's redirect. That is a call of its own, and
# its failure must not pass for the write's.
REDIRECTED = "stormless.redirected_write"


def redirected_write(method: str, notes: dict[str, Any]) -> UnknownOutcome | None:
    """The write whose redirect a request follows, if any."""
    if method != "GET":
        notes.pop(REDIRECTED, None)
    return notes.get(REDIRECTED)


class Failed(Exception):
    """There is no response and nothing was applied. Each client has its own exception for this."""

    def __init__(self, message: str, is_timeout: bool) -> None:
        super().__init__(message)
        self.is_timeout = is_timeout


class Call:
    """`headers` has its names in lower case. `body` is None for a stream. `notes` is a dict of the
    request that its client passes on to a redirect: httpx's `extensions`, or the `hooks` of requests."""

    def __init__(
        self,
        proxy: Proxy,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None,
        notes: dict[str, Any],
    ) -> None:
        self._proxy = proxy
        self._request = method, url, headers, body
        self._began = time.time()
        self.added: dict[str, str] = {}
        """The headers to add to the request."""
        if method not in ("GET", "HEAD"):
            # If the proxy makes a key and then dies, the next proxy can tell the key from this.
            self.added["stormless-key-seed"] = os.urandom(32).hex()
        if proxy.deadline_ms:
            self.added["stormless-timeout-ms"] = str(proxy.deadline_ms)
        self._earlier = _repeats.earlier_doubt(*self._request)
        if self._earlier and _repeats.has_no_key(headers):
            if _repeats.RETRY_COUNT in headers:
                _repeats.remember(*self._request, self._earlier)
            raise self._earlier
        if self._earlier and self._earlier.first_sent and "stormless-first-sent" not in headers:
            self.added["stormless-first-sent"] = self._earlier.first_sent.isoformat()
        self._notes = notes
        self._redirected_write = redirected_write(method, notes)
        self._earlier = self._earlier or self._redirected_write

    def pass_on_timeouts(self, connect: float | None, read: float | None) -> float | None:
        """Has the proxy keep to the client's timeouts. Returns how long to wait for a response."""
        if connect is not None and connect != read:
            self.added["stormless-connect-timeout-ms"] = str(math.ceil(connect * 1000))
        _, _, headers, body = self._request
        length = str(len(body)) if body is not None else headers.get("content-length", "")
        if read is None or not length.isdecimal() or int(length) > MAX_SMALL_BODY:
            return read
        limit = min(math.ceil(read * 1000), self._proxy.deadline_ms or math.inf)
        self.added["stormless-timeout-ms"] = str(limit)
        return read + GRACE

    def has_error(self, status: int, headers: Mapping[str, str]) -> bool:
        """Whether this response stands for an exception."""
        outcome = headers.get("stormless-outcome")
        if status in (301, 302, 303) and self._request[0] not in ("GET", "HEAD"):
            write = self._notes[REDIRECTED] = self._unknown("its redirect has failed", {}, headers)
            _repeats.remember(*self._request, write)
        # After a 401, httpx's auth flows send the first request again, which is the write. Those of
        # requests are response hooks, which repeat only this request.
        is_challenge = status == 401 and not self._notes.get("response")
        if self._redirected_write and (outcome == "failed" or is_challenge):
            return True
        return "stormless-error" in headers or outcome == "unknown"

    def error(self, response: Any, body: bytes) -> Exception:
        """The exception for a response that has one. This may block."""
        if self._redirected_write:
            self._redirected_write.response = response
            return self._redirected_write
        headers, code = response.headers, response.headers.get("stormless-error")
        detail = code or f"the last response had the status {response.status_code}"
        if code:
            # The response to a HEAD request has no body.
            with suppress(ValueError):
                problem = json.loads(body)
                detail = problem.get("detail") or problem["title"]
        # With other credentials, the key's first write stands, and this request says nothing of it.
        if headers.get("stormless-outcome") == "unknown" or code == "other-credentials":
            return self._in_doubt(detail, self._describe(), response)
        if code in NETWORK_ERRORS:
            return self._earlier or Failed(detail, code in ("upstream-timeout", "request-stalled"))
        return self._earlier or Error(detail)

    def after_break(self, error: Exception, response: object = None) -> Exception:
        """The exception for a client's `error` after the request was handed over. May block."""
        if self._redirected_write:
            self._redirected_write.__cause__ = error
            return self._redirected_write
        described = self._describe()
        # If the proxy cannot say, even a GET may be a write.
        if described.get("is_write") is False:
            return error
        why = f"its response did not arrive whole ({type(error).__name__})"
        unknown = self._in_doubt(why, described, response)
        unknown.__cause__ = error
        return unknown

    def not_sent(self, error: Exception) -> Exception:
        """The exception for an `error` before the request was handed over."""
        return self._earlier or error

    def _describe(self) -> dict[str, Any]:
        method, url, headers, body = self._request
        lines = [*headers.items(), *self.added.items(), ("stormless-describe", method)]
        kept = [(_bytes(name), _bytes(it)) for name, it in lines if name not in FRAMING]
        small = body if body and len(body) <= MAX_SMALL_BODY else b""
        # A proxy that is dying can still accept one connection.
        for _ in range(2):
            try:
                reply = self._proxy.ask("OPTIONS", url, kept, small)
                return dict(json.loads(reply.body)) if reply.status == 200 else {}
            except (TimeoutError, ValueError, TypeError, Error):
                break
            except BROKEN:
                continue
        return {}

    def _in_doubt(self, why: str, described: dict[str, Any], response: Any) -> UnknownOutcome:
        error = self._unknown(why, described, {} if response is None else response.headers)
        error.response = response
        _repeats.remember(*self._request, error)
        return error

    def _unknown(
        self, why: str, described: dict[str, Any], told: Mapping[str, str]
    ) -> UnknownOutcome:
        """`told` are the headers of its response."""
        method, url, headers, _ = self._request
        first_sent = datetime.fromtimestamp(self._began, timezone.utc)
        texts = [described.get("first_sent"), told.get("stormless-first-sent")]
        texts += [it.get("stormless-first-sent") for it in (headers, self.added)]
        for text in filter(None, texts):
            with suppress(ValueError, TypeError):
                first_sent = min(first_sent, datetime.fromisoformat(text.replace("Z", "+00:00")))
        own_key = headers.get("idempotency-key") or told.get("idempotency-key")
        # The path may hold the key, and the query a secret.
        return UnknownOutcome(
            f"the {method} to {urlsplit(url).netloc} may or may not have been applied: {why}",
            described.get("key") if described else own_key,
            first_sent,
            told.get("stormless-journal-id") or described.get("journal_id"),
        )


def _bytes(text: str) -> bytes:
    return text.encode("latin-1", "replace")
