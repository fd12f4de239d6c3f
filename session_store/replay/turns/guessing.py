"""Finds likely values for the state keys whose value before a turn is not in the record."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from session_store.replay.record import RecordedTurn
from session_store.replay.turns.comparing import UNSET, Difference, unequal_parts

Guesses = dict[str, Any]
_MOST_CONSTANTS = 8


def next_guesses(
    turn: RecordedTurn,
    best: Guesses,
    read: Mapping[str, list[Any]],
    differences: Sequence[Difference],
    first_writes: Mapping[str, tuple[Any, Any]],
) -> Iterator[Guesses]:
    """Changes to the best guesses so far, the most likely first.

    `read` has the unknown keys that the code has read, each with the constants of the code that read it.
    """
    used = {key: best.get(key, turn.state.get(key, UNSET)) for key in read}
    worked_out = {key: _undone(used[key], *values) for key, values in first_writes.items() if key in read}
    yield best | {key: value for key, value in worked_out.items() if value is not UNSET}
    yield {key: _before(value) for key, value in turn.unwritten.items()} | best
    pairs = [pair for each in differences for _, *pair in unequal_parts(each.recorded, each.now)]
    for key, guess in used.items():
        for recorded, now in pairs:
            if (value := _shown_in(guess, recorded, now)) is not UNSET:
                yield best | {key: value}
    for key, guess in used.items():
        first = turn.unwritten.get(key, turn.state.get(key, ""))
        for value in (first, _before(first), UNSET, type(first)(), *_near(read[key], key, first)):
            if not (type(value) is type(guess) and value == guess):
                yield best | {key: value}


def _before(first: Any) -> Any:
    """A value that a key may have had before it was first written."""
    if isinstance(first, bool):
        return not first
    return first[:-1] if isinstance(first, list) else first


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _undone(guess: Any, recorded: Any, now: Any) -> Any:
    """The code has made `now` from `guess`. This is the value from which it would make `recorded`."""
    if _is_number(recorded) and _is_number(now):
        return (guess if _is_number(guess) else 0) + recorded - now
    if type(recorded) is not type(now):
        return UNSET
    if isinstance(now, list | str):
        added = len(now) - (len(guess) if type(guess) is type(now) else 0)
        return recorded[: len(recorded) - added] if 0 <= added <= len(recorded) else UNSET
    if isinstance(now, dict):
        known = guess if isinstance(guess, dict) else {}
        parts = {
            key: known.get(key, UNSET) if now.get(key) == value else _undone(known.get(key, UNSET), value, now.get(key))
            for key, value in recorded.items()
        }
        return {key: value for key, value in parts.items() if value is not UNSET} | {
            key: value for key, value in recorded.items() if key not in now
        }
    return UNSET


def _shown_in(guess: Any, recorded: Any, now: Any) -> Any:
    """For code that has copied the key's value into another, or into a text."""
    if recorded is UNSET or now is UNSET:
        return UNSET
    if now == guess or (guess is UNSET and not now):
        return recorded
    if not (isinstance(recorded, str) and isinstance(now, str)):
        return _undone(guess, recorded, now)
    was, is_now = recorded.split(), now.split()
    for one, other in zip(was, is_now, strict=False):
        if one != other:
            word, other_word = one.strip(".,:;!?"), other.strip(".,:;!?")
            with contextlib.suppress(ValueError):
                return _undone(guess, int(word), int(other_word))
            return word
    return UNSET


def _near(constants: list[Any], key: str, first: Any) -> list[Any]:
    """Code that chooses by a key mostly compares it with a constant."""
    kind = (int, float) if _is_number(first) else (str,) if isinstance(first, str) else ()
    values = [each for each in dict.fromkeys(each for each in constants if type(each) in kind) if each != key]
    values = values[:_MOST_CONSTANTS]
    return values + [each + step for each in values if _is_number(each) for step in (1, -1)]
