"""Steps through JSON text of any length, and holds one value at a time."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

MAX_VALUE_CHARACTERS = 2**30
CHUNK_CHARACTERS = 2**16
# Only strings are longer tokens than this. So an error further than this from the buffer's end is a real error,
# and not a token that the end of the buffer has cut in two.
_LOOKAHEAD = 16
# Files that were joined with `cat` can each start with a BOM.
_SPACES = " \t\r\n\ufeff"
_SPACE = re.compile(f"[{_SPACES}]*")


class BareConstant(float):
    """NaN or Infinity written as a word. Python reads them, but they are not JSON."""


class BrokenJson(Exception):
    def __init__(self, reason: str, line: int | None) -> None:
        super().__init__(reason)
        # None if the text ended, or the next record began, before the value was closed.
        self.line = line


class JsonCursor:
    """A position in JSON text, which is given whole as `text` or fetched in chunks with `read`."""

    def __init__(self, text: str = "", line: int = 1, read: Callable[[int], str] | None = None) -> None:
        self.line = line
        self.last_line_read = line
        self.bare_constants = 0
        # Set for JSON Lines, so that a line that was cut short does not swallow the next.
        self.one_record_per_line = False
        self._buffer, self._at, self._read = text, 0, read
        self._at_line_start = True
        self._decoder = json.JSONDecoder(parse_constant=self._bare_constant)

    def peek(self, length: int = 1) -> str:
        """Skips white space and returns what follows, which is empty at the end."""
        while True:
            if self._buffer[self._at : self._at + 1] in _SPACES:
                space = _SPACE.match(self._buffer, self._at)
                self._advance(space.end() if space else self._at)
            if self._at + length <= len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + length]

    def value(self) -> tuple[Any, str]:
        """The next value, and its text if that has several lines."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + _LOOKAHEAD > len(self._buffer)
                reason, position = error.msg.removesuffix(" at").removesuffix(" starting"), error.pos
                if not (cut and self._fill()):
                    raise self._broken(reason[0].lower() + reason[1:], position) from None
            except RecursionError:
                raise BrokenJson("it is nested too deeply (900 levels are read)", self.line) from None
            except ValueError:
                raise BrokenJson("an integer has too many digits (4,300 are read)", self.line) from None
            else:
                # A number at the end of the buffer may continue in the next chunk.
                if end + _LOOKAHEAD <= len(self._buffer) or not self._fill():
                    text = self._buffer[self._at : end] if self._buffer.find("\n", self._at, end) >= 0 else ""
                    self._advance(end)
                    self.last_line_read = self.line
                    return value, text

    def items(self) -> Iterator[int]:
        """Yields each index of the array that comes next. The caller must then read that item."""
        return self._entries("[", "]")

    def members(self) -> Iterator[str]:
        """Yields each key of the object that comes next. The caller must then read its value."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._broken("expecting a key in double quotes", self._at)
            key, _text = self.value()
            self._take(":")
            yield key

    def rest_of_line(self) -> str:
        while (end := self._buffer.find("\n", self._at)) < 0 and self._fill():
            pass
        end = end + 1 if end >= 0 else len(self._buffer)
        text = self._buffer[self._at : end]
        self._advance(end)
        return text

    def skip_to_record(self, after_line: int) -> int:
        """Moves to a later line that starts with `{`, or to the end. Returns the last line passed over."""
        last = self.last_line_read
        while (first := self.peek()) and not (first == "{" and self._at_line_start and self.line > after_line):
            last = self.line
            end = self._buffer.find("\n", self._at)
            self._advance(end if end >= 0 else len(self._buffer))
        return last

    def _entries(self, opening: str, closing: str) -> Iterator[int]:
        self._take(opening)
        if self.peek() == closing:
            self._take(closing)
            return
        index = 0
        yield index
        while self._take("," + closing) == ",":
            index += 1
            yield index

    def _take(self, expected: str) -> str:
        found = self.peek()
        if not found or found not in expected:
            raise self._broken("expecting " + " or ".join(map(repr, expected)), self._at)
        self._at += 1
        self._at_line_start, self.last_line_read = False, self.line
        if self.one_record_per_line and found in "[:," and self.peek() == "{" and self._at_line_start:
            raise self._broken("expecting a value", self._at)
        return found

    def _broken(self, reason: str, position: int) -> BrokenJson:
        starts_record = self._buffer.startswith("{", position) and (
            self._at_line_start if position == self._at else self._buffer[position - 1] == "\n"
        )
        if starts_record or position >= len(self._buffer):
            return BrokenJson("the value that starts on this line is not closed", None)
        return BrokenJson(reason, self.line + self._buffer.count("\n", self._at, position))

    def _advance(self, to: int) -> None:
        if to > self._at:
            self.line += self._buffer.count("\n", self._at, to)
            self._at_line_start = self._buffer[to - 1] == "\n"
            self._at = to
        # Drop text that has been read: each JSONDecodeError counts lines from the buffer's start, which takes time.
        if self._at > CHUNK_CHARACTERS and self._at * 8 > len(self._buffer):
            self._buffer, self._at = self._buffer[self._at :], 0

    def _fill(self) -> bool:
        """Reads another chunk into the buffer. Returns False at the end of the input."""
        if self._read is None:
            return False
        held = len(self._buffer) - self._at
        if held > MAX_VALUE_CHARACTERS:
            raise BrokenJson(f"a value is longer than {MAX_VALUE_CHARACTERS:,} characters", self.line)
        # A long value is decoded anew after each read. Doubling the buffer keeps the total time linear.
        more = self._read(max(CHUNK_CHARACTERS, min(held, MAX_VALUE_CHARACTERS - held)))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        else:
            self._read = None
        return bool(more)

    def _bare_constant(self, word: str) -> BareConstant:
        self.bare_constants += 1
        return BareConstant(word)
