"""One client's way through a session's events. It reads them itself, so a slow one holds nothing up."""

import asyncio
import contextlib
import math
import operator
import re
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from google.adk.events.event import Event

from session_store import adk
from session_store.database.base import Locked, Mode
from session_store.database.transaction import Row, Transaction
from session_store.errors import InvalidInputError, RunNotFoundError
from session_store.events.hydrate import build_event
from session_store.events.ids import is_storable_id
from session_store.events.jsontext import loads
from session_store.runs.following.partials import speaker_of
from session_store.runs.following.watching import Watch, watching
from session_store.storage.owners import SessionKey
from session_store.storage.runs import news
from session_store.storage.runs.news import Stamp
from session_store.storage.runs.run_rows import Status
from session_store.storage.sessions import reading
from session_store.storage.sessions.handles import to_event
from session_store.storage.store import Store

# In the `custom_metadata` of a partial event: its place in its message. At 0 the message begins, or begins again.
PIECE = "session_store_piece"
# A partial event's id says where its follower stood, so that it can go on from there.
_PARTIAL_ID = re.compile(r"partial-(\d{1,18})-(\d{1,18})-(\d{1,9})")
_FOLLOWED_SECONDS = 120.0


class Follower:
    def __init__(self, store: Store, key: SessionKey, run: int | None) -> None:
        self._store, self._key, self._run = store, key, run
        # The last stored event that it has given, and the attempt and the number of the last partial one.
        self._seq = self._attempt = self._partial = 0
        self._marked_at = -math.inf
        # Tell the session and the run from later ones with the same name.
        self._origin, self._arrival = 0, None
        # Whether nothing will come: it stands at the end of a run that has ended.
        self.is_at_the_end = False

    async def begin(self, after: str | int | None) -> "Follower":
        """`after` is an event's id, or its number."""
        await self._store.prepare()
        key, run = self._key, self._run
        if not (run is None or (type(run) is int and 0 < run < 2**62)):
            raise InvalidInputError("run must be a run's number, from 1.")
        is_id = isinstance(after, str) and is_storable_id(after)

        def read(tx: Transaction) -> tuple[Row | None, int | None]:
            head = tx.first(*news.query(key, run, 2**62))
            return head, news.seq_of(tx, key, str(after)) if is_id else None

        head, seq = await self._store.browse(read, key)
        if head is None:
            raise adk.SessionNotFoundError(f"Session not found: {key.session_id}")
        if run and head.status is None:
            raise RunNotFoundError(f"The {key} has no run {run}.")
        if seq is None and (partial := _PARTIAL_ID.fullmatch(str(after))):
            seq, self._attempt, self._partial = map(int, partial.groups())
        if isinstance(after, str) and (seq is None or seq > head.last_seq):
            raise InvalidInputError(f"The {key} has no event {after[:100]!r}. Follow it from its start.")
        self._seq = after if isinstance(after, int) else seq or 0
        self._origin, self._arrival = Stamp.of(head, None).origin, head.create_time
        self._keep_to_the_run(head)
        return self

    def _keep_to_the_run(self, head: Row) -> int:
        """Returns the last event that may be given now."""
        if self._run is None:
            return int(head.last_seq)
        is_gone = head.create_time != self._arrival
        if is_gone or not news.has_begun(head):
            self.is_at_the_end = is_gone or bool(head.cancel_requested)
            return 0
        self._seq = max(self._seq, head.start_seq)
        is_skipped = head.status == Status.WAITING and head.cancel_requested
        last = int(head.last_seq if head.end_seq is None else head.end_seq)
        self.is_at_the_end = (head.end_seq is not None or is_skipped) and self._seq >= last
        return last

    async def events(self) -> AsyncGenerator[Event, None]:
        if self.is_at_the_end:
            return
        watch, streamed = Watch(self._key, self._run, self._origin), None
        with watching(self._store, watch):
            while True:
                await self._mark()
                watch.changed.clear()
                asked_after = self._seq
                rows = await self._store.database.query(*news.query(self._key, self._run, asked_after))
                if not rows or (stamp := Stamp.of(head := rows[0], head)).origin != self._origin:
                    return  # The session has been deleted.
                watch.stamp, last = stamp, self._keep_to_the_run(head)
                async for event in self._stored(rows, last):
                    yield event
                self._seq = max(self._seq, min(last, asked_after + news.EVENTS_AT_ONCE))
                self._keep_to_the_run(head)
                if self.is_at_the_end:
                    return
                if self._seq < last:
                    continue
                if stamp.streamed not in (None, streamed) and (self._run is None or head.status == Status.RUNNING):
                    partials, has_more = await self._store.database.read(self._read_partials)
                    for event in partials:
                        yield event
                    if has_more:
                        continue
                    streamed = stamp.streamed
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_FOLLOWED_SECONDS / 2):
                        await watch.changed.wait()

    async def _mark(self) -> None:
        """If the row is locked, it is tried again at the next news. Until then a poll finds stored events."""
        if time.monotonic() - self._marked_at >= _FOLLOWED_SECONDS / 4:
            with contextlib.suppress(Locked):
                await self._store.database.run(
                    lambda tx: news.mark_as_followed(tx, self._key, _FOLLOWED_SECONDS), Mode.ONE_TRY
                )
                self._marked_at = time.monotonic()

    async def _stored(self, rows: Sequence[Row], last: int) -> AsyncGenerator[Event, None]:
        codec, key = self._store.codec, self._key
        wanted = sorted((r for r in rows if r.seq and self._seq < r.seq <= last), key=operator.attrgetter("seq"))
        for stored in reading.decrypted_events(codec, key, wanted):
            if reading.attachments_needed(one := [stored]):
                await self._store.database.read(lambda tx: reading.with_attachments(tx, codec, key, one))
            yield to_event(codec, key, *one[0])

    def _read_partials(self, tx: Transaction) -> tuple[list[Event], bool]:
        """None of a message that is whole by now, and none while it has yet to give events that came before."""
        attempt, number = self._attempt, self._partial
        rows, has_more = news.read_partials(tx, self._store.codec, self._key, attempt, number)
        found: list[Any] = [(each, *loads(line)) for each, text in rows for line in text.split("\n")[:-1]]
        found = [each for each in found if each[0] != attempt or each[1] > number]
        if not found:
            return [], False
        whole = news.last_words(tx, self._key, min(each[3] for each in found))
        events: list[Event] = []
        for attempt, number, piece, seq, document in found:
            if seq > self._seq:
                return events, True
            event = build_event(document)
            if whole.get(speaker_of(event), 0) <= seq:
                event.id = f"partial-{self._seq}-{attempt}-{number}"
                event.custom_metadata = (event.custom_metadata or {}) | {PIECE: piece}
                events.append(event)
            self._attempt, self._partial = attempt, number
        return events, has_more
