"""Opens a file of sessions, so that it and each session's events can be read more than once."""

import contextlib
import io
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from session_store.errors import InvalidInputError
from session_store.events.codec import Codec, NewEvent
from session_store.operations.transfer.session_files import FileSession, SessionFile
from session_store.operations.transfer.spool import Spool
from session_store.storage.sessions import reading

Source = str | os.PathLike[str] | IO[bytes]
_CHARACTERS_AT_ONCE = 8 * 2**20


class SpooledSession(NamedTuple):
    """A session whose events can be read more than once."""

    session: FileSession
    batches: Spool[list[NewEvent]]

    def events(self) -> Iterator[NewEvent]:
        return itertools.chain.from_iterable(self.batches)


@contextlib.contextmanager
def opened_file(source: Source, codec: Codec) -> Iterator[SessionFile]:
    """It can be read twice: once to check it, and once to store it."""
    with contextlib.ExitStack() as stack:
        try:
            stream = stack.enter_context(open(source, "rb")) if isinstance(source, str | os.PathLike) else source
        except OSError as error:
            raise InvalidInputError(f"Cannot read {source}: {error.strerror}.") from None
        if stream is source or not stream.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            stream = copy
        name = str(source) if isinstance(source, str | os.PathLike) else "The input"
        yield SessionFile(stack.enter_context(io.TextIOWrapper(stream, "utf-8-sig")), name, codec)


@contextlib.contextmanager
def spooled(session: FileSession) -> Iterator[SpooledSession]:
    with Spool[list[NewEvent]]() as batches:
        batches.extend(_in_batches(session.events))
        yield SpooledSession(session, batches)


def _in_batches(events: Iterator[NewEvent]) -> Iterator[list[NewEvent]]:
    batch: list[NewEvent] = []
    size = 0
    for event in events:
        batch.append(event)
        size += sum(map(len, [*event.row.texts(), *event.row.attachments.values()]))
        if len(batch) >= reading.EVENTS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
