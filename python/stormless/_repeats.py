"""Recognises an SDK's own retry of a write that is unknown.

The proxy sees each retry as a new call. Without this it would send the write again, or report
`failed` for a write whose first call may have been applied.
"""

import hashlib
import time
from collections.abc import Mapping
from contextlib import suppress

from ._errors import UnknownOutcome

# Longer than any SDK pauses between two retries.
REMEMBERED_FOR = 300.0
# The SDKs of OpenAI, Anthropic and others count their retries in this header.
RETRY_COUNT = "x-stainless-retry-count"

# The oldest is first. Each operation on a dict is atomic, so it needs no lock.
_unknown: dict[bytes, tuple[float, UnknownOutcome]] = {}


def _identity(
    method: str, url: str, headers: Mapping[str, str], body: bytes | None
) -> bytes | None:
    """What all of an SDK's attempts at one call have in common, if the request is an SDK's."""
    if RETRY_COUNT in headers:
        # Each attempt of an upload has another boundary.
        is_stable = not str(headers.get("content-type")).startswith("multipart/")
        detail = body if body and is_stable else b""
    elif str(headers.get("user-agent")).startswith("Stripe/") and "idempotency-key" in headers:
        detail = str(headers["idempotency-key"]).encode()
    else:
        return None
    return hashlib.sha256(f"{method} {url} ".encode() + detail).digest()


def remember(
    method: str, url: str, headers: Mapping[str, str], body: bytes | None, error: UnknownOutcome
) -> None:
    if identity := _identity(method, url, headers, body):
        now = time.monotonic()
        # Another thread may be changing the dict. The next call then goes on with this.
        with suppress(StopIteration, KeyError, RuntimeError):
            while _unknown[oldest := next(iter(_unknown))][0] < now:
                del _unknown[oldest]
        _unknown.pop(identity, None)
        # A copy has no traceback or response, which would keep the bodies in memory.
        _unknown[identity] = now + REMEMBERED_FOR, _copy(error)


def earlier_doubt(
    method: str, url: str, headers: Mapping[str, str], body: bytes | None
) -> UnknownOutcome | None:
    """How the call that this request repeats has ended, if that was unknown."""
    if not _unknown or headers.get(RETRY_COUNT) == "0":
        return None
    found = _unknown.get(_identity(method, url, headers, body) or b"")
    return _copy(found[1]) if found and found[0] > time.monotonic() else None


def _copy(error: UnknownOutcome) -> UnknownOutcome:
    return UnknownOutcome(str(error), error.key, error.first_sent, error.journal_id)
