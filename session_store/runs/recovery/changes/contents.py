"""Compares, copies and restores the content of a value that can be changed in place."""

import contextlib
import copy
import dataclasses
import io
import pickle
from typing import Any, NoReturn

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from session_store.runs.recovery.values import NotKept


class Snapshot(bytes):
    """The content of a value that can be changed in place."""


class _Packed(bytes):
    """A copy that is built only if it is needed, which few are. It holds built-in types alone, and is never stored."""


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> NoReturn:
        """Called for each value that is not of a built-in type."""
        raise pickle.PicklingError


def can_change(value: Any) -> bool:
    return isinstance(value, dict | list | set) or (hasattr(value, "__dict__") and type(value) is not NotKept)


def _has_fields(value: Any) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(value)


def snapshot(value: Any) -> Any:
    """Any other value is its own snapshot."""
    if can_change(value):
        with contextlib.suppress(ValueError, TypeError):
            return Snapshot(to_json(value, bytes_mode="base64", fallback=lambda part: id(part)))
    return value


def copy_of(value: Any, content: Any) -> Any:
    """`content` is the value's snapshot. Give the result to `unpacked` before any use."""
    if type(content) is not Snapshot or not (isinstance(value, dict | list | set) or _has_fields(value)):
        return value
    with contextlib.suppress(pickle.PicklingError, RecursionError):
        _Packer(file := io.BytesIO()).dump(value)
        return _Packed(file.getvalue())
    plain = from_json(content)
    with contextlib.suppress(Exception):  # Users' classes may refuse to be compared or copied.
        if plain != value:
            to_json(value, bytes_mode="base64")  # It raises for what is no data, such as a client.
            return copy.deepcopy(value)
    return plain


def unpacked(value: Any) -> Any:
    return pickle.loads(value) if type(value) is _Packed else value


def refill(target: Any, source: Any) -> Any:
    """Gives `target` the content of `source`, so that all who hold it see that. Returns `source` if it cannot."""
    if type(target) is not type(source) or target is source:
        return source
    if isinstance(target, list):
        target[:] = [*map(refill, target, source), *source[len(target) :]]
    elif isinstance(target, dict | set):
        content = (
            {key: refill(target.get(key), each) for key, each in source.items()} if type(target) is dict else source
        )
        target.clear()
        target.update(content)
    elif _has_fields(target):
        refill(vars(target), vars(source))
    else:
        return source
    return target
