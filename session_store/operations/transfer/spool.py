"""Keeps parsed data on disk, so that a transaction can read it again when it is repeated."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import Generic, Self, TypeVar

from session_store.errors import InvalidInputError

T = TypeVar("T")
IN_MEMORY_BYTES = 8 * 2**20


class Spool(Generic[T]):
    """A list in a file that has no name. Only what it has pickled itself is unpickled."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self._length = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def extend(self, items: Iterable[T]) -> None:
        """All items are added before any is read."""
        for item in items:
            try:
                pickle.dump(item, self._file)
                self._file.flush()
            except OSError as error:
                raise InvalidInputError(
                    f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a larger disk."
                ) from None
            self._length += 1

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._length))
