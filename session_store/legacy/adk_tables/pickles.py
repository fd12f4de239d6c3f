"""Reads the pickled `actions` of ADK's first tables as plain data.

Nothing that a pickle names is imported or called. Each class or function becomes a placeholder that only records its
arguments. Afterwards a fixed list turns the common ones, such as `datetime`, into values.
"""

import datetime
import functools
import io
import pickle
import pickletools
import posixpath
import re
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, ClassVar

from session_store.events.documents import Document, without_defaults
from session_store.events.flatten import DEEPEST, Limits, flatten

_ACTIONS = "google.adk.events.event_actions.EventActions"
_ADK_MODULES = ("google.adk.", "google.genai.", "fastapi.openapi.")
# A pickle can name one value many times over, so that a few hundred bytes expand to gigabytes.
_MAX_EXPANSION = 200
_SMALL_PICKLE_BYTES = 600
_UNSET = object()


class _Placeholder:
    named: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any = _UNSET

    def __new__(cls, *arguments: Any, **keywords: Any) -> "_Placeholder":
        instance = super().__new__(cls)
        instance.arguments = (*arguments, keywords) if keywords else arguments
        return instance

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__dict__.setdefault("members", {})[key] = value

    def append(self, item: Any) -> None:
        self.__dict__.setdefault("members", []).append(item)

    def __call__(self, *arguments: Any) -> "_Placeholder":
        """A method that was fetched with `getattr`."""
        owner, method = self.arguments
        return _placeholder_for(f"{owner.named}.{method}")(*arguments)


@functools.lru_cache(maxsize=4096)
def _placeholder_for(name: str) -> type[_Placeholder]:
    return type("Placeholder", (_Placeholder,), {"named": name})


class _PlaceholderUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _placeholder_for(f"{module}.{name}")


def read_actions(data: bytes) -> Document:
    """Raises ValueError. The result may be shared between calls: do not change it."""
    return _read_small(data) if len(data) < _SMALL_PICKLE_BYTES else _read(data)


def written_since_2_9(data: bytes) -> bool:
    """Whether ADK 2.9 or later wrote it, and so stored UTC. 2.7 and 2.8 did too, but cannot be recognised."""
    return b"transfer_reason" in data and "transfer_reason" in _fields(data)


def field_names(data: bytes) -> set[str]:
    """A pickle has every field of its writer's `EventActions`, set or not. Raises ValueError."""
    return set(_fields(data))


def _fields(data: bytes) -> dict[str, Any]:
    try:
        _refuse_huge_memo(data)
        actions = _PlaceholderUnpickler(io.BytesIO(data)).load()
    except Exception as error:  # The unpickler raises nearly any type on damaged input.
        raise ValueError(f"its pickle is damaged ({type(error).__name__}: {str(error)[:100]})") from None
    if actions is None:
        return {}
    if not isinstance(actions, _Placeholder) or actions.named != _ACTIONS:
        raise ValueError(f"its pickle holds {getattr(actions, 'named', type(actions).__name__)}, not EventActions")
    if not isinstance(actions.state, dict) or not isinstance(fields := actions.state.get("__dict__"), dict):
        raise ValueError("its pickled EventActions has no fields")
    return fields


def _read(data: bytes) -> Document:
    fields = without_defaults(_fields(data))
    limits = Limits(max_event_bytes=2**20 + _MAX_EXPANSION * len(data), max_depth=DEEPEST - 1)
    actions: Document = flatten(fields, limits, _plain)
    return actions


_read_small = functools.lru_cache(maxsize=256)(_read)


def _harmless_opcodes() -> re.Pattern[bytes]:
    """Matches a run of opcodes that `_refuse_huge_memo` can skip: the short ones, except LONG_BINPUT and STOP."""
    by_size: dict[int, bytes] = {}
    for opcode in pickletools.opcodes:
        if opcode.name not in ("LONG_BINPUT", "STOP"):
            size = opcode.arg.n if opcode.arg else 0
            by_size[size] = by_size.get(size, b"") + re.escape(opcode.code.encode("latin-1"))
    lengths = b"|".join(re.escape(bytes([length])) + b".{%d}" % length for length in range(256))
    choices = [b"[%b].{%d}" % (codes, size) for size, codes in sorted(by_size.items()) if size >= 0]
    choices.insert(1, b"[%b](?:%b)" % (by_size[pickletools.TAKEN_FROM_ARGUMENT1], lengths))
    return re.compile(b"(?:%b)*+" % b"|".join(choices), re.DOTALL)


_HARMLESS = _harmless_opcodes()


def _refuse_huge_memo(data: bytes) -> None:
    """The unpickler allocates its memo up to any index that a PUT names: 32 GB for five bytes."""
    stream = io.BytesIO(data)
    while True:
        skipped = _HARMLESS.match(data, stream.tell())
        stream.seek(skipped.end() if skipped else stream.tell())
        if data.startswith(pickle.STOP, stream.tell()):
            return
        opcode, argument, _ = next(pickletools.genops(stream))
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > len(data):
            raise ValueError("a memo index is out of range")


def _time_zone(value: Any) -> datetime.tzinfo:
    zone = _plain(value)
    if not isinstance(zone, datetime.tzinfo):
        raise ValueError(f"its pickle has a time zone of the unknown type {getattr(value, 'named', '?')}")
    return zone


def _fixed_offset(seconds: float) -> datetime.tzinfo:
    return datetime.timezone(datetime.timedelta(seconds=seconds))


def _enum_member(owner: Any, name: str) -> Any:
    """Some versions of Python pickle a member by its name."""
    if owner.named.endswith(".AuthCredentialTypes"):
        from google.adk.auth.auth_credential import AuthCredentialTypes

        return AuthCredentialTypes[name]
    return name


_MEANINGS: dict[str, Callable[..., Any]] = {
    "datetime.datetime": lambda data, *zone: datetime.datetime(data, *map(_time_zone, zone)),  # type: ignore[arg-type]
    "datetime.time": lambda data, *zone: datetime.time(data, *map(_time_zone, zone)),  # type: ignore[arg-type]
    "datetime.date": datetime.date,
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": lambda offset, *name: datetime.timezone(datetime.timedelta(*offset.arguments)),
    "zoneinfo.ZoneInfo._unpickle": lambda key, cached: zoneinfo.ZoneInfo(key),
    "pydantic_core._pydantic_core.TzInfo": _fixed_offset,
    "dateutil.tz.tz.tzutc": lambda: datetime.UTC,
    "pytz._UTC": lambda: datetime.UTC,
    "pytz._p": lambda key, offset=None, *rest: zoneinfo.ZoneInfo(key) if offset is None else _fixed_offset(offset),
    "builtins.getattr": _enum_member,
    "builtins.bytearray": lambda data=b"": data,
    "collections.OrderedDict": lambda: {},
    "collections.defaultdict": lambda factory=None: {},
    "collections.deque": lambda *bounds: [],
    **{f"pathlib.{module}{kind}PosixPath": posixpath.join for module in ("", "_local.") for kind in ("", "Pure")},
}


def _plain(value: Any) -> Any:
    """Replaces a placeholder with plain data, one level deep. `flatten` calls it again for the values inside."""
    if isinstance(value, type) and issubclass(value, _Placeholder):
        return value.named
    if not isinstance(value, _Placeholder):
        return value
    members = value.__dict__.get("members")
    if value.named in _MEANINGS:
        try:
            return members or _MEANINGS[value.named](*value.arguments)
        except (TypeError, AttributeError, LookupError, OverflowError):
            raise ValueError(f"its pickle has a malformed {value.named}") from None
    arguments = value.arguments[0] if len(value.arguments) == 1 else value.arguments
    parts = {"arguments": arguments} if value.arguments else {}
    parts |= {"members": members} if members else {}
    parts |= {"state": _attributes(value.named, value.state)} if value.state is not _UNSET else {}
    return next(iter(parts.values())) if len(parts) == 1 else parts


def _attributes(named: str, state: Any) -> Any:
    if isinstance(state, tuple) and len(state) == 2 and all(isinstance(each, dict | None) for each in state):
        return (state[0] or {}) | (state[1] or {})  # An object with slots.
    if not isinstance(state, dict):
        return state
    if named == "uuid.UUID" and isinstance(state.get("int"), int):
        return uuid.UUID(int=state["int"])
    if named.startswith("pydantic.networks.") and "_url" in state:
        return state["_url"]
    if not isinstance(state.get("__dict__"), dict) or not isinstance(state.get("__pydantic_extra__"), dict | None):
        return state
    fields = state["__dict__"] | (state.get("__pydantic_extra__") or {})
    if named.startswith(_ADK_MODULES):
        return {name: field for name, field in fields.items() if field is not None}
    return fields["root"] if fields.keys() == {"root"} else fields
