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
# Their older versions do not, so for a short time any equal request counts as a retry.
UNCOUNTED_FOR = 60.0

# The oldest is first. Each operation on a dict is atomic, so it needs no lock.
_unknown: dict[bytes, tuple[float, UnknownOutcome]] = {}


def has_no_key(headers: Mapping[str, str]) -> bool:
    """Whether the request is from one of those SDKs, whose retry must not be sent at all."""
    return RETRY_COUNT in headers or "x-stainless-lang" in headers


def _identity(
    method: str, url: str, headers: Mapping[str, str], body: bytes | None
) -> bytes | None:
    """What all of an SDK's attempts at one call have in common, if the request is an SDK's."""
    if has_no_key(headers):
        # Each attempt of an upload has another boundary, of the same length.
        is_stable = not headers.get("content-type", "").startswith("multipart/")
        detail = body if body and is_stable else headers.get("content-length", "").encode()
    elif headers.get("user-agent", "").startswith("Stripe/") and "idempotency-key" in headers:
        detail = headers["idempotency-key"].encode()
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
        is_uncounted = has_no_key(headers) and RETRY_COUNT not in headers
        _unknown[identity] = now + (UNCOUNTED_FOR if is_uncounted else REMEMBERED_FOR), _copy(error)


def earlier_doubt(
    method: str, url: str, headers: Mapping[str, str], body: bytes | None
) -> UnknownOutcome | None:
    """How the call that this request repeats has ended, if that was unknown."""
    if not _unknown or headers.get(RETRY_COUNT) == "0":
        return None
    found = _unknown.get(_identity(method, url, headers, body) or b"")
    return _copy(found[1]) if found and found[0] > time.monotonic() else None


def _copy(error: UnknownOutcome) -> UnknownOutcome:
    """A copy has no traceback or response, which would keep the bodies in memory."""
    return UnknownOutcome(str(error), error.key, error.first_sent, error.journal_id)
