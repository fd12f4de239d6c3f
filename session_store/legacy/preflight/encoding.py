"""Finds rows with a character that the database's encoding lacks. ADK could store it, because a pickle is bytes."""

from collections.abc import Iterable

from session_store.database.base import Database
from session_store.legacy.preflight.base import PreflightChecks
from session_store.legacy.preflight.finding import Finding, blocker, warning
from session_store.legacy.sync.ledger import Problem

_MOST_NAMED = 20
_TO_UTF8 = "Dump the database, and restore it into one that was created with ENCODING 'UTF8'."


class NarrowEncoding:
    """Only the server knows exactly what its encoding holds, so it is asked once about each character."""

    def __init__(self, database: Database, checks: type[PreflightChecks], name: str) -> None:
        self._database = database
        self._checks = checks
        self._name = name
        self._storable: dict[str, bool] = {}
        self._unchecked: list[tuple[str, tuple[str, ...], set[str]]] = []
        self._named: list[Problem] = []
        self._count = 0

    def note(self, table: str, key: tuple[str, ...], texts: Iterable[str]) -> None:
        if characters := {each for text in texts if not text.isascii() for each in text if not each.isascii()}:
            self._unchecked.append((table, tuple(key), characters))

    async def check_noted(self) -> None:
        """Call it between transactions: a character that the server refuses would abort one."""
        rows, self._unchecked = self._unchecked, []
        for table, key, characters in rows:
            for character in sorted(characters):
                if character not in self._storable:
                    self._storable[character] = await self._checks.can_store(self._database, character)
                if not self._storable[character]:
                    self._count += 1
                    if len(self._named) < _MOST_NAMED:
                        self._named.append(Problem(table, key, f"has {character!r} (U+{ord(character):04X})"))
                    break

    def findings(self) -> list[Finding]:
        message = (
            f"The database's encoding is {self._name}, so events and state with characters outside it are refused."
        )
        found = [warning("encoding", message, _TO_UTF8)]
        if self._count:
            message = f"Rows that {self._name} cannot store: {self._count:,}. {'; '.join(map(str, self._named))}."
            found.append(blocker("unstorable-row", message, f"{_TO_UTF8} Or repair or delete those rows."))
        return found
