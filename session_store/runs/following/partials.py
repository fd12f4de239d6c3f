"""Passes what a run streams to its followers. It goes through the database, and only while somebody follows."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from google.adk.events.event import Event

from session_store.errors import InvalidInputError, StoreError
from session_store.events.flatten import flatten
from session_store.events.jsontext import dumps
from session_store.events.state import without_temp
from session_store.runs.attempts import Attempt, Stop
from session_store.runs.following import watching
from session_store.storage.runs import news
from session_store.storage.runs.journal_rows import PIECE_CHARACTERS
from session_store.storage.runs.news import Speaker

logger = logging.getLogger("session_store")
_SECONDS_BETWEEN_WRITES = 0.03
_SECONDS_BETWEEN_LOOKS = 0.25
# Of messages that are not whole yet. Past that, followers get only the whole message.
_MOST_KEPT = 100_000


class _Partial(NamedTuple):
    # Among all of the attempt, and within its message.
    number: int
    piece: int
    # The number of the session's events when it was streamed.
    seq: int
    event: Event


def speaker_of(event: Event) -> Speaker:
    return news.speaker(event.author, event.branch, event.node_info.path)


class Sharing:
    """For one attempt. A follower who comes in mid-sentence gets the message from its beginning."""

    def __init__(self, attempt: Attempt) -> None:
        self._store, self._lease, self._stop = attempt.store, attempt.lease, attempt.stop
        self._attempt = secrets.randbits(48) + 2**48
        self._count = 0
        # For each message that is being streamed: the number of its first partial event, and how many it has.
        self._open: dict[Speaker, tuple[int, int]] = {}
        self._unwritten: list[_Partial] = []
        self._writing: asyncio.Task[None] | None = None

    def see(self, event: Event, seq: int) -> None:
        if not event.partial:
            if self._open and event.content and self._open.pop(speaker := speaker_of(event), None):
                self._unwritten = [each for each in self._unwritten if speaker_of(each.event) != speaker]
            watching.wake(self._store, self._lease.key)
        elif len(self._unwritten) < _MOST_KEPT:
            self._count += 1
            first, pieces = self._open.get(speaker := speaker_of(event), (self._count, 0))
            self._open[speaker] = first, pieces + 1
            self._unwritten.append(_Partial(self._count, pieces, seq, event))
            if self._writing is None or self._writing.done():
                self._writing = asyncio.ensure_future(self._write())

    def close(self) -> None:
        if self._writing:
            self._writing.cancel()

    async def _write(self) -> None:
        database, key = self._store.database, self._lease.key
        try:
            while self._unwritten:
                if not await database.query(news.IS_IT_FOLLOWED, key.where):
                    await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
                    continue
                partials, self._unwritten = self._unwritten, []
                await self._store_rows(list(self._rows(partials)))
                watching.wake(self._store, key)
                if self._lease.is_cancelled:
                    self._stop(Stop.CANCELLED)
                await asyncio.sleep(_SECONDS_BETWEEN_WRITES)
        except StoreError as error:
            logger.warning("Followers of the %s get a message only when it is whole: %s", key, error)

    async def _store_rows(self, rows: list[tuple[int, str]]) -> None:
        keep_from = min((first for first, _ in self._open.values()), default=self._count)
        await self._store.database.write(
            lambda tx: news.write_partials(tx, self._store.codec, self._lease, self._attempt, rows, keep_from)
        )

    def _rows(self, partials: list[_Partial]) -> Iterator[tuple[int, str]]:
        """One that is too large for a row is left out."""
        text, last = "", 0
        for number, piece, seq, event in partials:
            with contextlib.suppress(InvalidInputError):
                actions = event.actions.model_copy(update={"state_delta": without_temp(event.actions.state_delta)})
                document = flatten(event.model_copy(update={"actions": actions}), self._store.codec.limits)
                if len(line := dumps([number, piece, seq, document]) + "\n") <= PIECE_CHARACTERS:
                    if len(text) + len(line) > PIECE_CHARACTERS:
                        yield last, text
                        text = ""
                    text, last = text + line, number
        if text:
            yield last, text
