"""Decides which requests get 401 after a fault has made their credentials expire."""

from __future__ import annotations

from collections.abc import Hashable

from pytest_npipeline._interception.call import FRAMEWORK, Call


class Expiry:
    """Follows the calls of one run, for one fault with `failure="expired_credentials"`.

    A test's server often hands out the same token at every login. So a token works again once the
    job has repeated a call that it made before it first used the token.
    """

    def __init__(self) -> None:
        self._first_made: dict[Hashable, int] = {}
        self._first_used: dict[Hashable, int] = {}
        self._expired: Hashable | None = None

    def begin(self, call: Call) -> None:
        self._expired = call.details.operation.credentials

    def refuses(self, call: Call) -> bool:
        """Record a call, and return whether it carries the credentials that have expired."""
        credentials, order = call.details.operation.credentials, call.details.order
        first_made = self._first_made.setdefault((call.name, call.arguments, credentials), order)
        self._first_used.setdefault(credentials, order)
        if self._expired is None:
            return False
        if first_made < self._first_used[self._expired] and call.details.purpose != FRAMEWORK:
            self._expired = None
            return False
        return credentials == self._expired
