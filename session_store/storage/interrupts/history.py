"""How each event changes a session's interrupts, and the history of those changes, to which a rewind goes back."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from session_store.events.codec import EventRow
from session_store.events.documents import Document
from session_store.events.ids import hash_of
from session_store.events.interrupts import TOOL, Signals, can_enclose
from session_store.events.jsontext import canonical, for_text_column

# The `answered_seq` of an interrupt that has no reply.
OPEN = 0
_LEVELS = 3


class Entry(NamedTuple):
    """The columns of `store_interrupts` after its key."""

    id: str
    kind: str
    node_path: str | None
    timestamp: float
    asked_seq: int
    answered_seq: int


# Entries by the hash of their ids. None stands for one that is to be removed.
Changes = dict[str, Entry | None]


def changes_by(seq: int, row: EventRow, signals: Signals, entry_before: Callable[[str], Entry | None]) -> Changes:
    """What an event that is not a rewind changes. `entry_before` looks an entry up by the hash of its id."""
    changes: Changes = {}

    def current(id_hash: str) -> Entry | None:
        return changes[id_hash] if id_hash in changes else entry_before(id_hash)

    for id_hash in (hash_of(reply["id"]) for reply in signals.replies):
        if entry := current(id_hash):
            changes[id_hash] = entry._replace(answered_seq=seq)
    for id_hash in map(hash_of, signals.ends):
        if (entry := current(id_hash)) and entry.answered_seq == OPEN:
            changes[id_hash] = entry._replace(answered_seq=seq) if signals.dismisses else None
    for id_hash in map(hash_of, signals.enclosing):
        if (entry := current(id_hash)) and entry.answered_seq == OPEN and can_enclose(entry.kind, entry.node_path):
            changes[id_hash] = None
    for id, kind in signals.asks.items():
        changes[hash_of(id)] = Entry(for_text_column(id), kind, row.node_path, row.timestamp, seq, OPEN)
    return changes


class Decision(NamedTuple):
    """A row of `store_decisions` after the session's key, but with the approver's name in place of its digest."""

    answered_seq: int
    id_hash: str
    asked_seq: int
    kind: str
    node_path: str | None
    timestamp: float
    answer_time: float
    approver: str | None
    rewound: int = 0


def digest_of(reply: Document) -> str:
    return hash_of(canonical(reply.get("response")))


def decisions_by(
    seq: int,
    row: EventRow,
    signals: Signals,
    entry_before: Callable[[str], Entry | None],
    answer_to: Callable[[Entry, str], str],
) -> list[Decision]:
    """An answer that is only repeated decides nothing. `answer_to` gives the digest of an entry's last answer."""
    decided = {}
    for id, reply in {reply["id"]: reply for reply in signals.replies}.items():
        entry = entry_before(hash_of(id))
        if entry and (entry.answered_seq == OPEN or entry.kind == TOOL or answer_to(entry, id) != digest_of(reply)):
            decided[hash_of(id)] = entry
    for id_hash in map(hash_of, signals.ends if signals.dismisses else ()):
        if (entry := entry_before(id_hash)) and entry.answered_seq == OPEN:
            decided[id_hash] = entry
    return [
        Decision(seq, id_hash, e.asked_seq, e.kind, e.node_path, e.timestamp, row.timestamp, signals.answered_by)
        for id_hash, e in decided.items()
    ]


# Entries in nested dicts, under the first characters of their hash and then the whole hash.
# A snapshot never changes: the next one copies one path of dicts, and shares all others.
Snapshot = dict[str, Any]


def entry_in(snapshot: Snapshot, id_hash: str) -> Entry | None:
    for character in id_hash[:_LEVELS]:
        snapshot = snapshot.get(character, {})
    return snapshot.get(id_hash)


def with_entry(snapshot: Snapshot, id_hash: str, entry: object, level: int = 0) -> Snapshot:
    """None removes the entry."""
    if level == _LEVELS:
        return snapshot | {id_hash: entry}
    character = id_hash[level]
    return snapshot | {character: with_entry(snapshot.get(character, {}), id_hash, entry, level + 1)}


def differing(one: Snapshot, other: Snapshot, level: int = 0) -> Iterator[str]:
    """The hashes whose entries differ. It skips what the two share."""
    for name in () if one is other else one.keys() | other.keys():
        if level < _LEVELS:
            yield from differing(one.get(name, {}), other.get(name, {}), level + 1)
        elif one.get(name) != other.get(name):
            yield name


class History:
    """Takes a session's events in order, from the first. `now` holds its interrupts after the last of them."""

    def __init__(self) -> None:
        self.now: Snapshot = {}
        # The decisions that no rewind hides, and all of them, each under a hash of its key.
        self.standing: Snapshot = {}
        self.decisions: dict[str, Decision] = {}
        self._answers: dict[tuple[int, str], str] = {}
        self._before_invocation: dict[str, tuple[Snapshot, Snapshot]] = {}

    def add(self, seq: int, row: EventRow, signals: Signals | None) -> list[str]:
        """Returns the hashes of the event's decisions."""
        self._before_invocation.setdefault(row.invocation_id, present := (self.now, self.standing))
        if signals is None:
            return []
        if signals.rewinds_before:
            # It hides everything back to the start of that invocation, earlier rewinds included.
            self.now, self.standing = self._before_invocation.get(for_text_column(signals.rewinds_before), present)
            return []
        before = functools.partial(entry_in, self.now)
        made = decisions_by(
            seq, row, signals, before, lambda entry, id: self._answers.get((entry.answered_seq, id), "")
        )
        self._answers |= {(seq, reply["id"]): digest_of(reply) for reply in signals.replies}
        for id_hash, entry in changes_by(seq, row, signals, before).items():
            self.now = with_entry(self.now, id_hash, entry)
        by_hash = {hash_of(f"{seq} {decision.id_hash}"): decision for decision in made}
        for name, decision in by_hash.items():
            self.decisions[name], self.standing = decision, with_entry(self.standing, name, decision)
        return list(by_hash)

    def decisions_now(self, hashes: Iterable[str]) -> list[Decision]:
        return [self.decisions[name]._replace(rewound=int(not entry_in(self.standing, name))) for name in hashes]
