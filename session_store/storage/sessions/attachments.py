"""`store_attachments`: large inline data as bytes, once for each session."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from session_store.database.lookups import ForKeys
from session_store.database.transaction import Row, Transaction
from session_store.errors import UnreadableEventError
from session_store.events.attachments import Attachments
from session_store.events.encryption import CLEAR, Altered, EncryptionKey, Keyring, altered
from session_store.storage import tables
from session_store.storage.owners import SessionKey

# An attachment is stored in pieces, so that no driver holds the event loop for long, or meets a limit on packets.
PIECE_BYTES = 2**20
_c = tables.attachments.c
NAMED = [_c.app_name, _c.user_id, _c.session_id, _c.name]
_PRESENT = ForKeys(sa.select(_c.name).where(_c.piece == sa.literal_column("0")), *NAMED)
PIECES = ForKeys(sa.select(_c.name, _c.piece, _c.key_id, _c.data).order_by(_c.piece), *NAMED)


def name_of(session: SessionKey, digest: str, key: EncryptionKey | None) -> str:
    """Under a key, the name does not show which file it is, or that two sessions hold the same one."""
    return key.name_for("\0".join([*session, digest])) if key else digest


def _digests_by_name(session: SessionKey, digests: Sequence[str], keyring: Keyring) -> dict[str, str]:
    """Every name that these attachments may be stored under."""
    return {name_of(session, digest, key): digest for digest in digests for key in (None, *keyring.by_id.values())}


def _place(session: SessionKey, name: str, piece: int) -> str:
    return "\0".join([*session, name, str(piece), "attachment"])


def rows_of(session: SessionKey, digest: str, data: bytes, key: EncryptionKey | None) -> list[dict[str, Any]]:
    name, rows = name_of(session, digest, key), []
    for piece, start in enumerate(range(0, len(data), PIECE_BYTES)):
        part = data[start : start + PIECE_BYTES]
        stored = key.encrypt(part, _place(session, name, piece)) if key else part
        rows.append(
            {**session._asdict(), "name": name, "piece": piece, "key_id": key.id if key else CLEAR, "data": stored}
        )
    return rows


def insert(
    tx: Transaction, keyring: Keyring, key: EncryptionKey | None, session: SessionKey, attachments: Attachments
) -> None:
    """Stores those that the session lacks. The caller has locked it."""
    digests = _digests_by_name(session, list(attachments), keyring)
    present = {digests[row.name] for row in _PRESENT.rows(tx, [(*session, name) for name in digests])}
    new = {digest: data for digest, data in attachments.items() if digest not in present}
    rows = tx.aside(
        sum(map(len, new.values())),
        lambda: [row for digest, data in new.items() for row in rows_of(session, digest, data, key)],
    )
    tx.insert(tables.attachments, rows)


def joined(keyring: Keyring, session: SessionKey, pieces: Sequence[Row]) -> bytes:
    """One attachment, from its rows of PIECES."""
    try:
        return b"".join(
            row.data if row.key_id == CLEAR else keyring.get(row.key_id).decrypt(row.data, _place(session, row.name, n))
            for n, row in enumerate(pieces)
        )
    except Altered:
        raise altered(f"An attachment of {session}") from None


def read(tx: Transaction, keyring: Keyring, session: SessionKey, sizes: Mapping[str, int]) -> dict[str, bytes]:
    """`sizes` has the attachments that the session's events refer to."""
    digests = _digests_by_name(session, list(sizes), keyring)
    by_name: dict[str, list[Row]] = defaultdict(list)
    for row in PIECES.rows(tx, [(*session, name) for name in digests]):
        if row.key_id == CLEAR:
            keyring.require_clear_allowed(f"An attachment of {session}")
        by_name[row.name].append(row)
    found = tx.aside(
        sum(sizes.values()), lambda: {digests[name]: joined(keyring, session, rows) for name, rows in by_name.items()}
    )
    if any(len(found.get(digest, b"")) != size for digest, size in sizes.items()):
        if unknown := _key_ids(tx, session) - {CLEAR, *keyring.by_id}:
            raise keyring.lacking(sorted(unknown))
        raise UnreadableEventError(
            f"An attachment of {session} is missing from store_attachments, or incomplete. "
            "Restore it from a backup, or delete the session."
        )
    return found


_KEY_IDS = ForKeys(sa.select(_c.key_id).distinct(), *NAMED[:3])


def _key_ids(tx: Transaction, session: SessionKey) -> set[str]:
    return {row.key_id for row in _KEY_IDS.rows(tx, [session])}
