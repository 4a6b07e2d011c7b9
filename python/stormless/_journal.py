"""Waits for a journal's entry to end."""

import json
import time
from dataclasses import dataclass, field
from typing import Literal

from ._connection import BROKEN
from ._errors import Error, UnknownOutcome
from ._proxy import Proxy

FIRST_PAUSE = 0.02
LONGEST_PAUSE = 0.5


@dataclass(frozen=True)
class JournalEntry:
    """A write that has ended."""

    id: str
    state: Literal["answered", "applied", "failed"]
    """`answered` includes a refusal, such as a 400. `failed` means that it was not applied."""
    attempts: int
    status: int | None
    """The status of its last response."""
    headers: dict[str, str] = field(repr=False)
    """The stored response's headers, with their names in lower case."""
    content: bytes = field(repr=False)
    """The stored response's body, in the `Content-Encoding` that it was sent in."""


class Wait:
    """Call `poll`, and pause for `next_pause`, until there is an entry."""

    def __init__(self, proxy: Proxy, journal_id: str, timeout: float | None) -> None:
        if not (isinstance(journal_id, str) and journal_id.isascii() and journal_id.isalnum()):
            raise Error("that is not the id of a journal's entry")
        self._proxy, self._id = proxy, journal_id
        self._ends_at = None if timeout is None else time.monotonic() + timeout
        self._pause = FIRST_PAUSE
        self._state = "the proxy does not answer"

    def poll(self) -> JournalEntry | None:
        try:
            return self._read()
        except BROKEN:
            # The entry outlives a restart of the proxy.
            self._state = "the proxy does not answer"
            return None

    def _read(self) -> JournalEntry | None:
        path = f"/.stormless/journal/{self._id}"
        reply = self._proxy.ask("GET", path, [])
        if reply.status >= 500:
            raise ConnectionError
        if reply.status != 200:
            raise Error("the proxy has no journal, or the journal has no such entry")
        status = json.loads(reply.body)
        state, needs = status["state"], status["needs"]
        if state == "unknown":
            message = f"no safe step is left; see `stormless journal show {self._id}`"
            raise UnknownOutcome(f"the write may have been applied: {message}", journal_id=self._id)
        if state in ("pending", "in-doubt"):
            self._state = f"it is {state}" + (f", and needs {needs}" if needs else "")
            return None
        headers, content = dict[str, str](), b""
        if state != "failed":
            _, headers, content = self._proxy.ask("GET", f"{path}/answer", [])
            if "stormless-error" in headers:
                return None
        return JournalEntry(self._id, state, status["attempts"], status["status"], headers, content)

    def next_pause(self) -> float:
        pause, self._pause = self._pause, min(self._pause * 2, LONGEST_PAUSE)
        if self._ends_at is None:
            return pause
        left = self._ends_at - time.monotonic()
        if left <= 0:
            raise TimeoutError(f"the entry {self._id} has not ended: {self._state}")
        return min(pause, left)

    def block(self) -> JournalEntry:
        while (entry := self.poll()) is None:
            time.sleep(self.next_pause())
        return entry
