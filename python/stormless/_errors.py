"""The package's exceptions."""

from datetime import datetime
from typing import Any


class Error(Exception):
    """The proxy cannot start, or a setting or a request cannot be used. Nothing was sent."""

    __module__ = "stormless"


class UnknownOutcome(Exception):
    """The write may or may not have been applied. Do not send it again as a new write.

    This is not an exception of the HTTP client, so code that retries those does not catch it.
    """

    __module__ = "stormless"

    key: str | None
    """The write's idempotency key, if it has one."""
    first_sent: datetime | None
    """When it was first sent. This is None only in the exception from `wait_for`."""
    journal_id: str | None
    """Its entry in the journal, if that is known."""
    response: Any
    """The last response, as the HTTP client's own type, or None."""

    def __init__(
        self,
        message: str,
        key: str | None = None,
        first_sent: datetime | None = None,
        journal_id: str | None = None,
        response: object = None,
    ) -> None:
        super().__init__(message)
        self.key = key
        self.first_sent = first_sent
        self.journal_id = journal_id
        self.response = response

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # Task queues pickle exceptions. The response is left out, since it holds credentials.
        return UnknownOutcome, (str(self), self.key, self.first_sent, self.journal_id)
