"""Refuses to delete sessions that have saved files, unless the files go too or the caller says to keep them.

ADK's artifact services cannot list the files of an unknown session, so nothing would find them again.
"""

import contextlib
from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from session_store.database.lookups import Unplanned
from session_store.database.transaction import Transaction
from session_store.errors import EncryptionError, InvalidInputError, UpgradeError
from session_store.events.codec import Codec
from session_store.events.encryption import ENCRYPTED_START
from session_store.events.jsontext import loads
from session_store.storage import tables
from session_store.storage.owners import SessionKey
from session_store.storage.sessions import reading

USER_PREFIX = "user:"
_KEEP = "add --keep-files (keep_files=True)"
_events = tables.events.c
_actions = sa.cast(_events.actions, sa.Text)
_MAY_NAME_A_FILE = (
    sa.select(_events.seq, *reading.EVENT_COLUMNS)
    .where(reading.ITS_EVENTS, _events.seq > sa.bindparam("after"), _events.seq <= sa.bindparam("up_to"))
    .where(sa.or_(_actions.like('%"artifact_delta"%'), _actions.like(f"{ENCRYPTED_START}%")))
    .order_by(_events.seq)
    .limit(Unplanned(sa.bindparam("limit", type_=sa.BigInteger)))
)
_LAST_SEQ = sa.select(_events.seq).where(reading.ITS_EVENTS).order_by(_events.seq.desc())
_LAST_SEQ = _LAST_SEQ.limit(Unplanned(sa.literal_column("1")))
_SEARCHED_AT_ONCE = 5000


def check_choice(artifact_service: object, keep_files: bool) -> None:
    if artifact_service is not None and keep_files:
        raise InvalidInputError("Name an artifact service to delete the files, or keep them, but not both.")


def refusal(reason: str) -> InvalidInputError:
    return InvalidInputError(
        f"{reason}. To delete the files too, add --artifact-service-uri (artifact_service=). To leave them, {_KEEP}."
    )


@contextlib.contextmanager
def asking_if_unreadable() -> Iterator[None]:
    try:
        yield
    except (EncryptionError, UpgradeError) as error:
        raise (EncryptionError if isinstance(error, EncryptionError) else UpgradeError)(
            f"The events must be read to see whether they saved files. {error} Or, to leave any files, {_KEEP}."
        ) from error


def require_none(tx: Transaction, codec: Codec, keys: Sequence[SessionKey], *, with_user_files: bool) -> None:
    for key in keys:
        if any(with_user_files or not name.startswith(USER_PREFIX) for name in _names(tx, codec, key)):
            raise refusal(f"The {key} has saved files, which nothing would find again once it is deleted")


def _names(tx: Transaction, codec: Codec, key: SessionKey) -> Iterator[str]:
    after, last = 0, tx.first(_LAST_SEQ, key.where)
    while last and after < last.seq:
        page = {"after": after, "up_to": after + _SEARCHED_AT_ONCE, "limit": reading.EVENTS_AT_ONCE}
        rows = tx.rows(_MAY_NAME_A_FILE, key.where | page)
        for _, row in reading.decrypted_aside(tx, codec, key, rows):
            yield from loads(row.actions or "{}").get("artifact_delta") or ()
        after = rows[-1].seq if len(rows) == page["limit"] else page["up_to"]
