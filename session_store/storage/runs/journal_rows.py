"""The rows of `store_journal`: texts that belong to a run. Each is cut into numbered pieces, which are encrypted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.transaction import Row, Transaction
from session_store.errors import EncryptionError
from session_store.events.codec import Codec
from session_store.events.encryption import ENCRYPTED_START, Altered, EncryptionKey, altered
from session_store.events.ids import hash_of
from session_store.events.jsontext import dumps
from session_store.storage import key_list, tables
from session_store.storage.owners import SessionKey, matching

# A piece fits the smallest packet that MySQL allows by default, even when it is encrypted.
PIECE_CHARACTERS = 500_000
# The run's request and its finished steps. `runs.recovery.records` has the format.
STEPS = "steps"
# The kind of its lines that name a stored event.
EVENT = "event"
# Only there once the agent has had its say, and ADK is compacting the session.
CLOSING = "closing"
# Partial events for followers. In place of a run's number they have a random one of the attempt that streams them.
PARTIALS = "partials"
# Names the A2A task that is to end with the run.
TASK = "task"
# The events that a turn needs, for `SinceCompaction`. It belongs to no run.
SHORTLIST = "shortlist"
# With a colon and the hash of an interrupt's id: its announcement and its deadline.
QUESTION = "question"
# In place of a run's number, in rows that belong to the session itself.
NO_RUN = 0

_c = tables.journal.c
OF_SESSION = matching(_c.app_name, _c.user_id, _c.session_id)
_OF_PART = sa.and_(OF_SESSION, _c.part == sa.bindparam("of_part"))
_PIECES = sa.select(_c.part, _c.run, _c.position, _c.data).order_by(_c.run, _c.position)
_OF_ANY_RUN = _PIECES.where(_OF_PART)
_OF_RUN = _OF_ANY_RUN.where(_c.run == sa.bindparam("item"))
_ANY = sa.select(_c.run).where(_OF_PART, _c.run == sa.bindparam("item"), _c.position == sa.bindparam("at"))
_DELETE = tables.journal.delete().where(_OF_PART, _c.run <= sa.bindparam("item"))
_e = tables.events.c
# The last event that a run has stored itself. A later message of the user, or a bare change of state, may not be one.
_LAST_OWN_EVENT = (
    sa.select(_e.id)
    .where(
        matching(_e.app_name, _e.user_id, _e.session_id),
        _e.seq >= sa.bindparam("first"),
        _e.invocation_id == sa.bindparam("invocation"),
        sa.or_(_e.author != sa.literal_column("'user'"), _e.seq == sa.bindparam("first")),
        sa.or_(_e.content.is_not(None), _e.node_path.is_not(None)),
    )
    .order_by(_e.seq.desc())
    .limit(sa.literal_column("1"))
)


def of_request(request_id: str) -> str:
    """The part that ties a request id to its run. It holds a digest of the message."""
    return f"request:{hash_of(request_id)}"


def of_invocation(invocation_id: str) -> str:
    """The part that a run leaves for the later runs of its invocation."""
    return f"invocation:{hash_of(invocation_id)}"


class JournalPage(NamedTuple):
    """Pieces that are written together. Writing a page again replaces them."""

    position: int
    pieces: list[str]

    @classmethod
    def of(cls, text: str, position: int = 0) -> "JournalPage":
        return cls(position, [text[n : n + PIECE_CHARACTERS] for n in range(0, len(text), PIECE_CHARACTERS)])


def encrypted(key: EncryptionKey | None, owner: Sequence[Any], piece: str) -> str:
    """`owner` is the row's whole primary key."""
    return key.encrypt_text(piece, _place(owner)) if key else piece


def decrypted(codec: Codec, owner: Sequence[Any], data: str) -> str:
    """Raises `Altered` for a piece that fails its check."""
    if data.startswith(ENCRYPTED_START):
        return codec.keyring.decrypt_text(data, _place(owner))
    if not codec.keyring.accept_clear:
        raise Altered
    return data


def _place(owner: Sequence[Any]) -> str:
    return "\0".join([*map(str, owner), "journal"])


def write(
    tx: Transaction, codec: Codec, session: SessionKey, part: str, run: int, page: JournalPage, due: float | None = None
) -> None:
    """The caller has locked the session. `due` is only for a question's part."""
    key = key_list.key_to_write_with(tx, codec.keyring)
    for position, piece in enumerate(page.pieces, page.position):
        owner = (*session, part, run, position)
        row = dict(zip(_c.keys(), (*owner, encrypted(key, owner, piece), None if position else due), strict=True))
        tx.upsert(tables.journal, [row], ("data", "due_time"))


def read(tx: Transaction, codec: Codec, session: SessionKey, part: str, run: int) -> list[str]:
    """Raises `Altered` if a piece fails its check, or is missing."""
    return _pieces(codec, session, tx.rows(_OF_RUN, session.where | {"of_part": part, "item": run}))


def read_steps(tx: Transaction, codec: Codec, run: Row) -> list[str]:
    """As `read`. That the last pieces are missing shows in an event of the run which the others do not name."""
    session = SessionKey.of(run)
    pieces = read(tx, codec, session, STEPS, run.number)
    if pieces and run.invocation_id is not None:
        last = tx.first(_LAST_OWN_EVENT, session.where | {"first": run.start_seq + 1, "invocation": run.invocation_id})
        if last and f"\n{dumps([EVENT, last.id])[:-1]}," not in "".join(pieces):
            raise Altered
    return pieces


def find(tx: Transaction, codec: Codec, session: SessionKey, part: str) -> tuple[int, str] | None:
    """For a part that only one run has: that run's number, and the text."""
    rows = tx.rows(_OF_ANY_RUN, session.where | {"of_part": part})
    try:
        return (rows[0].run, "".join(_pieces(codec, session, rows))) if rows else None
    except Altered:
        raise damaged(session, part, rows[0].run) from None


def damaged(session: SessionKey, part: str, run: int) -> EncryptionError:
    return altered(f"The part {part!r} of run {run} of the {session} in store_journal")


def _pieces(codec: Codec, session: SessionKey, rows: Sequence[Row]) -> list[str]:
    if rows and rows[-1].position != len(rows) - 1:
        raise Altered
    return [decrypted(codec, (*session, row.part, row.run, row.position), row.data) for row in rows]


def exists(tx: Transaction, session: SessionKey, part: str, run: int, position: int = 0) -> bool:
    return tx.first(_ANY, session.where | {"of_part": part, "item": run, "at": position}) is not None


def delete(tx: Transaction, session: SessionKey, part: str, up_to_run: int) -> None:
    tx.execute(_DELETE, session.where | {"of_part": part, "item": up_to_run})
