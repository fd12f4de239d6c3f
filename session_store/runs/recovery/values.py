"""Writes Python values as JSON that gives them back exactly. A value that cannot come back so is marked as not kept.

Only the types below are known, and nothing is imported or called to read one. A class of the user's is looked up among
those that the process has already, and its instance is filled in without running its constructor.
"""

import base64
import builtins
import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import functools
import hashlib
import math
import pathlib
import sys
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NoReturn

import pydantic
from google.adk.auth.auth_credential import AuthCredential
from google.genai import types
from pydantic import BaseModel
from pydantic_core import PydanticCustomError, ValidationError

from session_store.events.jsontext import dumps

TAG = "$"
TEMP = "temp:"
_HEADERS = "the HTTP headers of the run"
_ADKS_OWN = ("temp:adk_", "temp:_adk")
# A text of this length is written once, however often a value refers to it.
_LONG_TEXT = 256
_WITH_HEADERS = (types.HttpOptions, types.HttpResponse)
_PLAIN = (type(None), bool)
_ONLY_TEXT = frozenset({str})
# Values that are their text: the tag, the way to the text, and the way back.
_AS_TEXT: dict[type, tuple[str, Callable[[Any], str], Callable[[str], Any]]] = {
    bytes: ("bytes", lambda data: base64.b64encode(data).decode(), base64.b64decode),
    bytearray: ("bytearray", lambda data: base64.b64encode(data).decode(), lambda t: bytearray(base64.b64decode(t))),
    float: ("float", repr, float),
    int: ("int", hex, lambda text: int(text, 16)),
    complex: ("complex", repr, complex),
    decimal.Decimal: ("decimal", str, decimal.Decimal),
    uuid.UUID: ("uuid", str, uuid.UUID),
    datetime.date: ("date", datetime.date.isoformat, datetime.date.fromisoformat),
    zoneinfo.ZoneInfo: ("zone", str, zoneinfo.ZoneInfo),
    type(pathlib.Path()): ("path", str, pathlib.Path),
    pathlib.PurePosixPath: ("posix path", str, pathlib.PurePosixPath),
    pydantic.AnyUrl: ("url", str, pydantic.AnyUrl),
    pydantic.HttpUrl: ("http url", str, pydantic.HttpUrl),
}
_FROM_TEXT = {tag: read for tag, _, read in _AS_TEXT.values()}
# Values that are a list of parts.
_AS_PARTS: dict[type, tuple[str, Callable[[Any], Any], Callable[[list[Any]], Any]]] = {
    tuple: ("tuple", iter, tuple),
    set: ("set", lambda items: sorted(items, key=repr), set),
    frozenset: ("frozenset", lambda items: sorted(items, key=repr), frozenset),
    collections.deque: ("deque", lambda items: (list(items), items.maxlen), lambda parts: collections.deque(*parts)),
    collections.OrderedDict: ("ordered", lambda items: [dict(items)], lambda parts: collections.OrderedDict(*parts)),
    collections.Counter: ("counter", lambda items: [dict(items)], lambda parts: collections.Counter(*parts)),
    datetime.timedelta: ("timedelta", lambda t: (t.days, t.seconds, t.microseconds), lambda p: datetime.timedelta(*p)),
    datetime.timezone: ("offset", lambda zone: [zone.utcoffset(None)], lambda parts: datetime.timezone(*parts)),
    datetime.time: (
        "time",
        lambda t: (t.hour, t.minute, t.second, t.microsecond, t.tzinfo, t.fold),
        lambda parts: datetime.time(*parts[:-1], fold=parts[-1]),
    ),
    datetime.datetime: ("datetime", lambda t: (t.date(), t.timetz()), lambda parts: datetime.datetime.combine(*parts)),
}
_FROM_PARTS = {tag: read for tag, _, read in _AS_PARTS.values()}
_PYDANTIC_OFFSET = type(pydantic.TypeAdapter(datetime.datetime).validate_python("2000-01-01T00:00Z").tzinfo)
_AS_PARTS[_PYDANTIC_OFFSET] = _AS_PARTS[datetime.timezone]


class UnknownClass(Exception):
    """The code no longer has a class that the journal names, or the class has other fields."""


MayCopy = Callable[["NotKept"], bool]
# Gives the value of a state key this content, and returns that value.
IntoState = Callable[[str, Any], Any]


class NotKept:
    """Stands in for a value that the journal does not hold. Any use of it stops the run."""

    def __init__(self, what: str, on_use: Callable[[str], BaseException], may_copy: MayCopy = lambda _: False) -> None:
        self.what, self._on_use, self._may_copy = what, on_use, may_copy

    def use(self, *_: Any, **__: Any) -> NoReturn:
        raise self._on_use(self.what)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries look for their protocols on any value.
            raise AttributeError(name)
        self.use()

    def __bool__(self) -> bool:
        """With `keys`, what ADK needs to copy headers into each request to a model, even one that is not sent."""
        return (self.what == _HEADERS and self._may_copy(self)) or self.use()

    def keys(self) -> tuple[()]:
        bool(self)
        return ()

    __call__ = __str__ = __format__ = __int__ = __float__ = __index__ = __len__ = use
    __iter__ = __getitem__ = __contains__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = use
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = use

    def __deepcopy__(self, memo: object) -> "NotKept":
        return self

    def __repr__(self) -> str:
        return f"<not kept: {self.what}>"


class Encoder:
    """For one value. A part that it refers to twice comes back as one object.

    `of_the_state` gives keys by the ids of their values. Such a part comes back as the object that the key then holds.
    """

    def __init__(
        self, *, keep_secrets: bool = False, for_digest: bool = False, of_the_state: dict[int, str] | None = None
    ) -> None:
        self._keep_secrets, self._for_digest, self._of_the_state = keep_secrets, for_digest, of_the_state
        # The number of each part, by its id. Holding the part keeps its id from being given to another object.
        self._numbers: dict[int, tuple[Any, Any]] = {}
        # A stand-in from an earlier attempt, if the value holds one.
        self.met: NotKept | None = None

    def whole(self, value: Any) -> Any:
        try:
            return self._encode(value)
        except RecursionError:
            return _not_kept("a value that is nested too deeply")

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            if len(value) < _LONG_TEXT or self._for_digest:
                return value
        elif kind in _PLAIN or (kind is int and abs(value) < 2**63) or (kind is float and math.isfinite(value)):
            return value
        elif kind is NotKept:
            self.met = value
            return _not_kept(value.what)
        if known := self._numbers.get(id(value)):
            return known[0] if self._for_digest else {TAG: "same", "as": known[0]}
        self._numbers[id(value)] = (len(self._numbers), value)
        encoded = self._encode_new(value, kind)
        if self._for_digest:
            # Equal values must give equal digests, whichever of their parts are one object.
            is_lost = type(encoded) is dict and encoded.get(TAG) == "not kept"
            encoded = _not_kept(encoded["what"]) if is_lost else {TAG: _hash(encoded)}
            self._numbers[id(value)] = (encoded, value)
        elif self._of_the_state and id(value) in self._of_the_state:
            return {TAG: "state", "key": self._of_the_state[id(value)], "of": encoded}
        return encoded

    def _encode_new(self, value: Any, kind: type) -> Any:
        if kind is str:
            return value
        if kind is list:
            return [self._encode(item) for item in value]
        if kind is dict:
            if TAG not in value and _ONLY_TEXT.issuperset(map(type, value)):
                # A dict that is built from a set has another order in each process.
                return self._members(dict(sorted(value.items())) if self._for_digest else value)
            return {TAG: "dict", "of": [[self._encode(key), self._member(key, each)] for key, each in value.items()]}
        if (name := _name_of(kind)) and issubclass(kind, BaseModel):
            return self._model(value, name)
        if as_text := _AS_TEXT.get(kind):
            return {TAG: as_text[0], "text": as_text[1](value)}
        if as_parts := _AS_PARTS.get(kind):
            return {TAG: as_parts[0], "of": [self._encode(part) for part in as_parts[1](value)]}
        if isinstance(value, BaseException):
            return self._error(value)
        if name is None:
            return {TAG: "not kept", "what": f"a value of type {kind.__name__}", "numbered": True}
        if isinstance(value, enum.Enum):
            return {TAG: "enum", "class": name, "of": self._encode(value.value)}
        if isinstance(value, tuple):
            return {TAG: "named tuple", "class": name, "of": [self._encode(item) for item in value]}
        fields = getattr(value, "__dict__", None) or {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        return {TAG: "dataclass", "class": name, "of": self._members(fields)}

    def _members(self, members: dict[str, Any]) -> dict[str, Any]:
        encoded = {}
        for name, value in members.items():
            if name.startswith(TEMP) and not self._keep_secrets:
                # ADK's own temporary values are left out altogether. It asks for a credential again if it finds none.
                if not (isinstance(value, AuthCredential) or name.startswith(_ADKS_OWN)):
                    encoded[name] = self._member(name, value)
            elif type(value) is str and len(value) < _LONG_TEXT:
                encoded[name] = value
            else:
                encoded[name] = self._encode(value)
        return encoded

    def _member(self, name: Any, value: Any) -> Any:
        return _not_kept(f"the state key {name!r}") if self._is_secret(name) else self._encode(value)

    def _is_secret(self, name: Any) -> bool:
        return type(name) is str and name.startswith(TEMP) and not self._keep_secrets

    def _model(self, model: BaseModel, name: str) -> Any:
        given, (none_by_default, empty_by_default) = model.__pydantic_fields_set__, _empty_defaults(type(model))
        may_go = none_by_default - given
        fields = {field: value for field, value in vars(model).items() if value is not None or field not in may_go}
        for field in empty_by_default - given:
            if type(fields.get(field)) is dict and not fields[field]:
                del fields[field]
        if self._for_digest:
            return {TAG: "model", "of": self._members({n: v for n, v in fields.items() if v is not None})}
        if isinstance(model, _WITH_HEADERS) and not self._keep_secrets and fields.get("headers") not in (None, {}):
            fields["headers"] = NotKept(_HEADERS, RuntimeError)
        encoded = {TAG: "model", "class": name, "of": self._members(fields)}
        if len(given) != len(fields):
            encoded["given"] = sorted(given)
        if model.__pydantic_extra__ is not None or model.__pydantic_private__ is not None:
            encoded["more"] = [self._encode(model.model_extra), self._encode(model.__pydantic_private__)]
        return encoded

    def _error(self, error: BaseException) -> Any:
        if isinstance(error, ValidationError):
            faults = [[each["type"], each["msg"], each["loc"]] for each in error.errors()]
            return {TAG: "validation error", "of": self._encode([error.title, faults])}
        if isinstance(error, OSError) and error.filename is not None:
            arguments = (*error.args, error.filename)
        else:
            arguments = error.args
        parts = [arguments, str(error), {n: v for n, v in vars(error).items() if not n.startswith("_adk")}]
        return {TAG: "error", "class": _qualified(type(error)), "of": self._encode(parts)}


class Decoder:
    """Numbers the parts in the same order as `Encoder`."""

    def __init__(
        self, on_use: Callable[[str], BaseException], may_copy: MayCopy, into_state: IntoState | None = None
    ) -> None:
        self._into_state = into_state or (lambda key, content: content)
        self._not_kept = functools.partial(NotKept, on_use=on_use, may_copy=may_copy)
        self._parts: list[Any] = []

    def decode(self, data: Any) -> Any:
        kind = type(data)
        if kind is not list and kind is not dict:
            if kind is str and len(data) >= _LONG_TEXT:
                self._parts.append(data)
            return data
        tag = data.get(TAG) if kind is dict else None
        if tag == "same":
            return self._parts[data["as"]]
        if tag == "not kept" and "numbered" not in data:
            return self._not_kept(data["what"])
        number = len(self._parts)
        if tag == "state":
            self._parts[number] = self._into_state(data["key"], self.decode(data["of"]))
            return self._parts[number]
        value: Any = kind() if tag is None else self._not_kept("a value that contains itself")
        self._parts.append(value)
        if kind is list:
            value += [self.decode(item) for item in data]
        elif tag is None:
            value.update(self._members(data))
        else:
            self._parts[number] = value = self._tagged(tag, data)
        return value

    def _members(self, members: dict[str, Any]) -> dict[str, Any]:
        return {name: self.decode(value) for name, value in members.items()}

    def _tagged(self, tag: str, data: dict[str, Any]) -> Any:
        if tag == "not kept":
            return self._not_kept(data["what"])
        if tag in _FROM_TEXT:
            return _FROM_TEXT[tag](data["text"])
        if tag == "dict":
            return {self.decode(key): self.decode(value) for key, value in data["of"]}
        if tag in _FROM_PARTS:
            parts = [self.decode(part) for part in data["of"]]
            lost = next((part for part in parts if type(part) is NotKept), None)
            return lost if lost is not None and tag != "tuple" else _FROM_PARTS[tag](parts)
        if tag == "validation error":
            title, faults = self.decode(data["of"])
            lines: Any = [{"type": PydanticCustomError(k, m), "loc": loc, "input": None} for k, m, loc in faults]
            return ValidationError.from_exception_data(title, lines)
        if tag == "error":
            return _error(_class_named(data["class"], BaseException), *self.decode(data["of"]))
        if tag == "enum":
            with contextlib.suppress(ValueError):
                return _class_named(data["class"], enum.Enum)(self.decode(data["of"]))
            raise UnknownClass(data["class"])
        if tag == "named tuple":
            return tuple.__new__(_class_named(data["class"], tuple), [self.decode(item) for item in data["of"]])
        return self._model(data) if tag == "model" else self._dataclass(data)

    def _model(self, data: dict[str, Any]) -> BaseModel:
        cls, given = _class_named(data["class"], BaseModel), self._members(data["of"])
        names, others = _fields_of(cls)
        values = dict.fromkeys(names)
        for name, field in others:
            if name not in given:
                if field.default_factory is not dict and field.is_required():
                    raise UnknownClass(data["class"])
                values[name] = {} if field.default_factory is dict else field.get_default(call_default_factory=True)
        extra, private = map(self.decode, data.get("more", [None, None]))
        model: BaseModel = object.__new__(cls)
        state = {"__dict__": values | given, "__pydantic_fields_set__": set(data.get("given", given))}
        BaseModel.__setstate__(model, state | {"__pydantic_extra__": extra, "__pydantic_private__": private})
        return model

    def _dataclass(self, data: dict[str, Any]) -> Any:
        cls, given = _class_named(data["class"], object), self._members(data["of"])
        if not dataclasses.is_dataclass(cls) or {field.name for field in dataclasses.fields(cls)} - given.keys():
            raise UnknownClass(data["class"])
        instance = object.__new__(cls)  # type: ignore[arg-type]
        for name, value in given.items():
            object.__setattr__(instance, name, value)
        return instance


def digest(value: Any) -> tuple[str, NotKept | None]:
    """A short text that is the same for equal values in every attempt, and a part of it that was not kept, if any."""
    encoder = Encoder(for_digest=True)
    encoded = encoder.whole(value)
    is_a_hash = type(encoded) is dict and len(encoded) == 1
    return encoded[TAG] if is_a_hash else _hash(encoded), encoder.met


def _hash(data: Any) -> str:
    return hashlib.blake2b(dumps(data).encode(), digest_size=8).hexdigest()


def _not_kept(what: str) -> dict[str, Any]:
    return {TAG: "not kept", "what": what}


@functools.lru_cache(maxsize=1024)
def _empty_defaults(model: type[BaseModel]) -> tuple[set[str], set[str]]:
    """The fields that need not be written while they are None, and while they are an empty dict."""
    fields = model.model_fields.items()
    return {n for n, each in fields if each.default is None}, {n for n, each in fields if each.default_factory is dict}


@functools.lru_cache(maxsize=1024)
def _fields_of(model: type[BaseModel]) -> tuple[list[str], list[tuple[str, Any]]]:
    """All names, and the fields that are not None by default."""
    fields = model.model_fields
    return list(fields), [(name, field) for name, field in fields.items() if field.default is not None]


def _qualified(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


@functools.lru_cache(maxsize=1024)
def _name_of(cls: type) -> str | None:
    """None for a class whose instances cannot be made again."""
    is_known = issubclass(cls, BaseModel | enum.Enum) or dataclasses.is_dataclass(cls)
    return _qualified(cls) if is_known or (issubclass(cls, tuple) and hasattr(cls, "_fields")) else None


def _class_named(name: str, base: type) -> Any:
    """Of several classes with the name, as a function that is called twice defines them, the newest."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, base):
        return found
    classes: list[Any] = [base]
    found = None
    for cls in classes:
        classes += [each for each in type.__subclasses__(cls) if each.__base__ is cls or base is not object]
        found = cls if cls.__qualname__ == path and cls.__module__ == module else found
    if found is None:
        raise UnknownClass(name)
    return found


def _error(cls: Any, arguments: tuple[Any, ...], text: str, attributes: dict[str, Any]) -> BaseException:
    def made(kind: Any) -> BaseException:
        built_in: Any = next(each for each in kind.__mro__ if getattr(builtins, each.__name__, None) is each)
        error: BaseException = built_in.__new__(kind, *arguments)
        built_in.__init__(error, *arguments)
        vars(error).update(attributes)
        return error

    if not any(type(each) is NotKept for each in (*arguments, *attributes.values())):
        with contextlib.suppress(Exception):
            if str(error := made(cls)) == text:
                return error
    # Its text is made from something that was not kept.
    own_text = {"__str__": lambda error: text, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return made(type(cls.__name__, (cls,), own_text))
