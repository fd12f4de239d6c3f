"""A session's runs and their journal, as its line of an export holds them.

They say which replies and request ids were handled, which nodes of a paused invocation have finished without an
event, and where a failed run can go on. Run numbers are part of some idempotency keys, so they must not start over.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic
import sqlalchemy as sa

from session_store.database.lookups import ForKeys
from session_store.database.transaction import Row, Transaction
from session_store.events.codec import Codec
from session_store.events.documents import Document
from session_store.events.encryption import Altered
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey
from session_store.storage.runs import journal_rows, run_rows
from session_store.storage.runs.journal_rows import JournalPage
from session_store.storage.runs.run_rows import JOURNALED, Status
from session_store.storage.sessions import owned_rows

_RUNS = ForKeys(run_rows.RUNS.order_by(tables.runs.c.number), *owned_rows.key_columns(tables.runs))
_JOURNAL = sa.select(tables.journal).where(journal_rows.OF_SESSION).order_by(*tables.journal.primary_key)
_DELETE_JOURNALS = tables.journal.delete().where(journal_rows.OF_SESSION, tables.journal.c.run != journal_rows.NO_RUN)
_Count = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
_Text = Annotated[str, pydantic.Field(pattern=r"^[^\x00]*$")]
_Part = Annotated[str, pydantic.Field(pattern=r"^[a-z]{1,32}(:[0-9a-f]{32})?$")]


class RunRecord(pydantic.BaseModel, strict=True, allow_inf_nan=False):
    number: _Count
    kind: Annotated[str, pydantic.Field(pattern=r"^[a-z]{1,32}$")]
    # Only runs that have ended, so that an import sets nothing going.
    status: Literal["finished", "failed", "cancelled", "given_up"]
    invocation_id: _Text | None
    attempts: _Count
    create_time: float
    end_time: float
    start_seq: _Count
    end_seq: _Count
    error: _Text | None
    # The text of each part.
    journal: dict[_Part, _Text]


_COLUMNS = [name for name in RunRecord.model_fields if name != "journal"]
_RECORDS = pydantic.TypeAdapter(list[RunRecord])


def runs_by_session(tx: Transaction, sessions: Sequence[Owner]) -> dict[SessionKey, list[Row]]:
    found: dict[SessionKey, list[Row]] = defaultdict(list)
    for run in _RUNS.rows(tx, sessions):
        found[SessionKey.of(run)].append(run)
    return found


def to_records(tx: Transaction, codec: Codec, head: Row, runs: Sequence[Row]) -> list[Document]:
    """An unfinished run that has begun is written as given up. One that has not is left out."""
    key, records = SessionKey.of(head), []
    journals = _journals(tx, codec, key)
    for run in runs:
        record = {name: getattr(run, name) for name in _COLUMNS}
        if run.end_time is None:
            if run.status == Status.WAITING and not run.attempts:
                continue
            status = Status.CANCELLED if run.cancel_requested else Status.GIVEN_UP
            record |= {"status": status.value, "end_time": run.create_time, "end_seq": head.seq}
            record["error"] = "It was unfinished when its session was exported"
        records.append(record | {"journal": journals[run.number] if run.kind in JOURNALED else {}})
    return records


def _journals(tx: Transaction, codec: Codec, key: SessionKey) -> dict[int, dict[str, str]]:
    found: dict[int, dict[str, str]] = defaultdict(dict)
    for (part, run), rows in itertools.groupby(tx.rows(_JOURNAL, key.where), operator.attrgetter("part", "run")):
        try:
            pieces = {
                row.position: journal_rows.decrypted(codec, (*key, part, run, row.position), row.data) for row in rows
            }
            found[run][part] = "".join(pieces[position] for position in range(len(pieces)))
        except (Altered, KeyError):  # A piece fails its check, or is missing.
            raise journal_rows.damaged(key, part, run) from None
    return found


def parse(given: Any, events: int) -> list[RunRecord]:
    """Raises ValueError. `events` is the number of the session's events in the file."""
    try:
        records = _RECORDS.validate_python(given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, ('runs', *first['loc'])))}: {first['msg']}") from None
    if any(earlier.number >= later.number for earlier, later in itertools.pairwise(records)):
        raise ValueError("the session's runs are not in the order of their numbers")
    if any(record.end_seq > events for record in records):
        raise ValueError("a run ends after the session's last event. Take it out of runs too")
    return records


def replace(tx: Transaction, codec: Codec, key: SessionKey, origin: int, records: Sequence[RunRecord]) -> None:
    """The caller has locked the session, and it has no unfinished run."""
    owned_rows.delete(tx, key, (tables.runs,))
    tx.execute(_DELETE_JOURNALS, key.where)
    ended = key._asdict() | {"session_origin": origin, "holder": 0, "lease_until": 0.0, "cancel_requested": 0}
    tx.insert(tables.runs, [ended | record.model_dump(include=set(_COLUMNS)) for record in records])
    for record in records:
        for part, text in record.journal.items():
            # A question's row is due at once. Whoever looks at it then finds its real time in its text.
            due = 0.0 if part.startswith(journal_rows.QUESTION) else None
            journal_rows.write(tx, codec, key, part, record.number, JournalPage.of(text), due)
