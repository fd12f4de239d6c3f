"""Walks through one session's events: are they all there, readable, and as they were appended?"""

import dataclasses
import hashlib
from collections.abc import Iterator

import sqlalchemy as sa

from session_store.database.lookups import KeyScan
from session_store.database.transaction import Row, Transaction
from session_store.errors import StoreError
from session_store.events.codec import Codec, EventRow
from session_store.events.encryption import CLEAR, MissingKeyError, key_id_in
from session_store.events.ids import hash_of
from session_store.events.interrupts import signals_of
from session_store.events.jsontext import canonical, for_text_column
from session_store.events.state import Scope, split_state
from session_store.storage import tables
from session_store.storage.faults import Fault
from session_store.storage.interrupts.history import History
from session_store.storage.sessions import checksums, reading
from session_store.storage.sessions.records import NumberedRow, SessionHead

EDITED = "edited-events"
# Whatever a row that was changed with SQL may make a reader raise.
UNREADABLE = (StoreError, ValueError, TypeError, KeyError, AttributeError, RecursionError)
FROM_A_BACKUP = "Restore the session's rows from a backup, or delete the session."
_EVENTS_AT_ONCE = 50
_NUMBERS_NAMED = 10
_WITHOUT_KEYS = Codec()
_SELECT = sa.select(tables.events.c.seq, *reading.EVENT_COLUMNS).where(reading.ITS_EVENTS)
_SCANS = {
    dialect: KeyScan(_SELECT, [tables.events.c.seq], dialect, few_rows=True)
    for dialect in ("sqlite", "postgresql", "mysql", "mariadb")
}


@dataclasses.dataclass
class Numbers:
    """Counts events, and keeps the numbers of the first few."""

    count: int = 0
    first: list[int] = dataclasses.field(default_factory=list)

    def add(self, start: int, end: int | None = None) -> None:
        numbers = range(start, start + 1 if end is None else end)
        self.count += len(numbers)
        self.first += numbers[: _NUMBERS_NAMED - len(self.first)]

    def __str__(self) -> str:
        more = f" and {self.count - len(self.first):,} more" if self.count > len(self.first) else ""
        return ", ".join(map(str, self.first)) + more


class EventWalk:
    """Raises MissingKeyError if an event is under a key that this process lacks."""

    def __init__(self, tx: Transaction, codec: Codec, head: SessionHead) -> None:
        self._codec, self._key, self._stored = codec, head.key, head.version
        self.events = 0
        self.missing, self.surplus, self.unreadable, self.misplaced = Numbers(), Numbers(), Numbers(), Numbers()
        # The size of each attachment that an event refers to, by its digest.
        self.attachments: dict[str, int] = {}
        # For each of the session's own state keys, by its hash: the last event that sets it, and a digest of the value.
        self.state: dict[str, tuple[int, bytes]] = {}
        self.key_ids: set[str] = set()
        self.history = History()
        notes = checksums.notes_of(tx, head.key)
        # The version that the rows lead to.
        self.version = checksums.after_noted_changes(head.version.at_creation(), notes)
        expected = 1
        for row in _SCANS[tx.dialect.name].all_rows(tx, None, _EVENTS_AT_ONCE, head.key.where):
            self.events += 1
            if not 1 <= row.seq <= head.version.seq:
                self.surplus.add(row.seq)
                continue
            self.missing.add(expected, row.seq)
            expected = row.seq + 1
            self.key_ids.add(key_id := key_id_in(row.content or row.actions))
            if event := self._read(row):
                self.version = self.version.after(_WITHOUT_KEYS if key_id == CLEAR else codec, [event])
                self.version = checksums.after_noted_changes(self.version, notes)
        self.missing.add(expected, head.version.seq + 1)

    def _read(self, stored: Row) -> EventRow | None:
        try:
            [(seq, row)] = reading.decrypted_events(self._codec, self._key, [stored])
            sizes = reading.attachments_needed([NumberedRow(seq, row)]).get(0, {})
            event = self._codec.to_event(row._replace(attachments=dict.fromkeys(sizes, b"")))
            document = self._codec.to_document(row)
            self.history.add(seq, row, signals_of(document))
            delta = document["actions"].get("state_delta") or {}
            for name, value in split_state(delta).get(Scope.SESSION, {}).items():
                self.state[hash_of(name)] = seq, digest_of(value)
            if (row.node_path or "") != for_text_column(event.node_info.path):
                self.misplaced.add(seq)
        except MissingKeyError:
            raise
        except UNREADABLE:
            self.unreadable.add(stored.seq)
            return None
        self.attachments |= sizes
        return row

    @property
    def is_whole(self) -> bool:
        return not (self.missing.count or self.surplus.count or self.unreadable.count)

    @property
    def can_show_edits(self) -> bool:
        """`rekey` does not renew a checksum, which was made from the clear text."""
        was_encrypted_later = not self._stored.began_with_keys and bool(self.key_ids - {CLEAR})
        return self._stored.is_verifiable and not (was_encrypted_later and self.version != self._stored)

    def faults(self, *, trusts_checksum: bool) -> Iterator[Fault]:
        def damage(code: str, message: str, remedy: str = FROM_A_BACKUP) -> Fault:
            return Fault(code, "damage", message, remedy, *self._key)

        if self.missing.count:
            yield damage("missing-events", f"Of its {self._stored.seq:,} events, these have no row: {self.missing}.")
        if self.surplus.count:
            message = f"It counts {self._stored.seq:,} events, but has rows with these numbers too: {self.surplus}."
            yield damage("surplus-events", message, "Delete those rows, or restore its row in store_sessions.")
        if self.unreadable.count:
            message = f"These events were altered, or the installed ADK cannot load them: {self.unreadable}."
            yield damage("unreadable-events", message, f"Use the ADK release that wrote them. Or: {FROM_A_BACKUP}")
        if self.misplaced.count:
            message = f"In these events, node_path is not the path in node_info: {self.misplaced}."
            yield damage(EDITED, message, "Set the two to the same path again.")
        elif trusts_checksum and self.is_whole and self.version != self._stored:
            yield damage(
                EDITED,
                "Its events do not give its checksum, so a row was changed with SQL.",
                f"If that was meant, as in a redaction, run `session-store doctor --repair --accept {EDITED} URL`. "
                "Otherwise restore its rows from a backup.",
            )


def digest_of(value: object) -> bytes:
    return hashlib.blake2b(canonical(value).encode(errors="surrogatepass"), digest_size=16).digest()
