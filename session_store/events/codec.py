"""The one place where events and state become rows, and rows become events and state."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from google.adk.events.event import Event

from session_store.errors import InvalidInputError
from session_store.events import attachments
from session_store.events.attachments import NO_ATTACHMENTS, Attachments
from session_store.events.documents import Document, check_document
from session_store.events.encryption import ENCRYPTED_START, Altered, EncryptionKey, Keyring, altered
from session_store.events.flatten import DEFAULT_LIMITS, Limits, flatten, flatten_state
from session_store.events.hydrate import build_event
from session_store.events.ids import hash_of
from session_store.events.interrupts import Signals, function_calls, signals_of
from session_store.events.jsontext import canonical, dumps, for_text_column, loads
from session_store.events.stamps import has_stamps, in_any_order
from session_store.events.state import StateChanges, StateEntry, split_state, without_temp

_OUTSIDE_A_NODE = {"path": ""}


class EventRow(NamedTuple):
    """The columns of `store_events` after its key, and the event's attachments. JSON columns hold their text."""

    id: str
    invocation_id: str
    author: str
    branch: str | None
    timestamp: float
    node_info: str | None
    node_path: str | None
    output: str | None
    route: str | None
    isolation_scope: str | None
    content: str | None
    actions: str | None
    long_running_tool_ids: str | None
    error_code: str | None
    error_message: str | None
    overflow: str | None
    # The bytes that `content` refers to. They have a table of their own.
    attachments: Attachments = NO_ATTACHMENTS

    def texts(self) -> list[str]:
        return list(filter(str.__instancecheck__, self))  # type: ignore[arg-type]


COLUMN_NAMES = EventRow._fields[:-1]
SECRET_COLUMNS = ("output", "content", "actions", "error_message", "overflow")
_SECRET = [(EventRow._fields.index(name), name) for name in SECRET_COLUMNS]
_AS_DIGITS = {
    flags: "".join(str(int(flag)) for flag in flags) for flags in itertools.product((False, True), repeat=len(_SECRET))
}
_IF_EMPTY = {"actions": None, "error_message": ""}


class Draft(NamedTuple):
    """An event as it was when its append was called. Encoding it takes long only if it has attachments."""

    document: Document
    attachment_bytes: int


class NewEvent(NamedTuple):
    """An event that is ready to be inserted."""

    row: EventRow
    signals: Signals | None
    # Empty for a copied or imported event: its session's state is copied too, and not replayed.
    state: StateChanges


class StateRow(Protocol):
    """A `StateEntry`, or a row of a state table."""

    @property
    def name(self) -> str: ...
    @property
    def exact_name(self) -> str | None: ...
    @property
    def value(self) -> str: ...


class Codec:
    """Rows are clear text everywhere but in the database: `storage` encrypts what it writes, and decrypts reads.

    `owner` is the key of a session, or for shared state that of a user or an app.
    """

    def __init__(
        self, limits: Limits = DEFAULT_LIMITS, keyring: Keyring | None = None, min_attachment_bytes: int | None = None
    ) -> None:
        if min_attachment_bytes is not None and not (type(min_attachment_bytes) is int and min_attachment_bytes > 0):
            raise InvalidInputError("min_attachment_bytes must be a positive whole number, or None.")
        self.limits = limits
        self.keyring = keyring or Keyring()
        self.min_attachment_bytes = min_attachment_bytes

    def encode_event(self, event: Event) -> NewEvent:
        """For an append: within the limits, with its state changes, and without `temp:` keys."""
        return self.encode_draft(self.draft(event))

    def draft(self, event: Event) -> Draft:
        if event.actions and (delta := event.actions.state_delta) and len(kept := without_temp(delta)) < len(delta):
            event = event.model_copy(update={"actions": event.actions.model_copy(update={"state_delta": kept})})
        taken: list[bytes] = []
        if self.min_attachment_bytes:
            content = attachments.numbering_large_data(event.content, self.min_attachment_bytes, taken)
        if not taken:
            return Draft(flatten(event, self.limits), 0)
        if (size := sum(map(len, taken))) > self.limits.max_event_bytes:
            raise self.limits.too_large()
        document = flatten(event.model_copy(update={"content": content}), self.limits)
        document["content"] = attachments.with_data(document["content"], lambda d: taken[d] if type(d) is int else d)
        return Draft(document, size)

    def encode_draft(self, draft: Draft) -> NewEvent:
        row, signals, _ = self.encode_document(draft.document)
        self.check_size(row)
        return NewEvent(row, signals, self._state_changes(draft.document.get("actions", {}).get("state_delta")))

    def encode_document(self, document: Document) -> NewEvent:
        """For a copy or an import. Raises InvalidInputError if it could not be loaded again."""
        check_document(document)
        return NewEvent(self.to_row(document), signals_of(document), {})

    def check_size(self, row: EventRow) -> None:
        self.limits.check_size(row.texts(), sum(map(len, row.attachments.values())))

    def fingerprint(self, row: EventRow) -> bytes:
        """What a session's checksum covers. With keys it leaves secrets out, or it would confirm a guess."""
        if self.keyring.first:
            return f"{row.timestamp + 0.0!r} {row.id} {sum(map(len, row.texts()))}".encode()
        return "\0".join([repr(row.timestamp + 0.0), *row.texts()]).encode()

    def to_row(self, document: Document) -> EventRow:
        """Checks nothing."""
        rest = dict(document)
        actions = dict(rest.pop("actions", None) or ())
        route = actions.pop("route", None)
        node_info = rest.pop("node_info", None)
        path = node_info.get("path") if node_info else None
        content, attached = self._stored_content(rest.pop("content", None))
        return EventRow(
            id=rest.pop("id"),
            invocation_id=_take_text(rest, "invocation_id") or "",
            author=_take_text(rest, "author") or "",
            branch=_take_text(rest, "branch"),
            timestamp=float(rest.pop("timestamp")),
            node_info=None if node_info is None or node_info == _OUTSIDE_A_NODE else dumps(node_info),
            node_path=for_text_column(path) if path else None,
            output=_take_json(rest, "output"),
            route=None if route is None else dumps(route),
            isolation_scope=_take_text(rest, "isolation_scope"),
            content=content,
            actions=dumps(actions) if actions else None,
            long_running_tool_ids=_take_json(rest, "long_running_tool_ids"),
            error_code=_take_text(rest, "error_code"),
            error_message=_take_text(rest, "error_message"),
            overflow=dumps(rest) if rest else None,
            attachments=attached,
        )

    def _stored_content(self, content: Document | None) -> tuple[str | None, Attachments]:
        if content is not None and self.min_attachment_bytes:
            return attachments.detach(content, self.min_attachment_bytes)
        return None if content is None else dumps(content), NO_ATTACHMENTS

    def to_document(self, row: EventRow, attachment_form: Callable[[bytes], Any] = attachments.as_text) -> Document:
        actions = loads(row.actions) if row.actions else {}
        document: Document = {
            "id": row.id,
            "invocation_id": row.invocation_id,
            "author": row.author,
            "timestamp": row.timestamp,
            "actions": actions,
            "node_info": loads(row.node_info) if row.node_info else {"path": ""},
        }
        if (content := row.content) is not None:
            attached = row.attachments
            document["content"] = attachments.attach(content, attached, attachment_form) if attached else loads(content)
        if row.output is not None:
            document["output"] = loads(row.output)
        if row.route is not None:
            actions["route"] = loads(row.route)
        if row.long_running_tool_ids is not None:
            document["long_running_tool_ids"] = loads(row.long_running_tool_ids)
        if row.branch is not None:
            document["branch"] = row.branch
        if row.isolation_scope is not None:
            document["isolation_scope"] = row.isolation_scope
        if row.error_code is not None:
            document["error_code"] = row.error_code
        if row.error_message is not None:
            document["error_message"] = row.error_message
        if row.overflow is not None:
            document.update(loads(row.overflow))
        return document

    def to_event(self, row: EventRow) -> Event:
        return build_event(self.to_document(row, bytes))

    def encrypt_row(self, key: EncryptionKey | None, owner: Sequence[str], seq: int, row: EventRow) -> EventRow:
        """The row as the database holds it."""
        if key is None:
            return row
        if row.content is None and row.actions is None:
            row = row._replace(actions="")  # A reader sees by `content` or `actions` that a row is encrypted.
        place, values = _place_of_event(owner, seq, row), list(row)
        for position, name in _SECRET:
            if isinstance(text := values[position], str):
                values[position] = key.encrypt_text(text, place + name)
        return EventRow._make(values)

    def decrypt_row(self, owner: Sequence[str], seq: int, row: EventRow) -> EventRow:
        if not (row.content or row.actions or "").startswith(ENCRYPTED_START):
            if self.keyring.first:
                self._check_clear_row(owner, seq, row)
            return row
        place, values, decrypt = _place_of_event(owner, seq, row), list(row), self.keyring.decrypt_text
        try:
            for position, name in _SECRET:
                if (text := values[position]) is not None:
                    values[position] = decrypt(text, place + name) or _IF_EMPTY[name]  # type: ignore[arg-type]
        except Altered:
            raise altered(f"Event {seq} of {owner}") from None
        return tuple.__new__(EventRow, values)

    def _check_clear_row(self, owner: Sequence[str], seq: int, row: EventRow) -> None:
        if any(text and text.startswith(ENCRYPTED_START) for text in (row.output, row.actions, row.overflow)):
            raise altered(f"Event {seq} of {owner}")
        self.keyring.require_clear_allowed(f"Event {seq} of {owner}")

    def route_of(self, row: EventRow) -> Any:
        return None if row.route is None else loads(row.route)

    def same_event(self, one: EventRow, other: EventRow) -> bool:
        """Whether two rows hold the same data, whatever the order of its keys."""
        return one == other or self._comparable(one) == self._comparable(other)

    def _comparable(self, row: EventRow) -> str:
        document = self.to_document(row)
        if has_stamps(document.get("custom_metadata")):
            for call in function_calls(document):
                call["args"] = in_any_order(call.get("args"))
        return canonical(document)

    def encode_initial_state(self, state: dict[str, Any]) -> StateChanges:
        """For a new session: within the limits, and without `temp:` keys."""
        changes = self._state_changes(flatten_state(without_temp(state), self.limits))
        self.limits.check_size([text for entries in changes.values() for e in entries for text in (e.name, e.value)])
        return changes

    def _state_changes(self, state: Document | None) -> StateChanges:
        return {scope: self.encode_state(values) for scope, values in split_state(state).items()} if state else {}

    def encode_state(self, values: Document) -> list[StateEntry]:
        """The keys of one scope, named without its prefix. The values must be plain data."""
        return [self.encode_entry(name, value, place) for place, (name, value) in enumerate(values.items())]

    def encode_entry(self, name: str, value: Any, place: int) -> StateEntry:
        shown = for_text_column(name)
        return StateEntry(hash_of(name), shown, None if shown == name else dumps(name), dumps(value), place)

    def decode_entries(self, entries: Iterable[StateEntry]) -> Document:
        return {self.state_name(entry): loads(entry.value) for entry in entries}

    def decode_state(self, owner: Sequence[str], rows: Iterable[StateRow], prefix: str = "") -> Document:
        """From rows of a state table."""
        return {prefix + self.state_name(row): loads(self.decrypt_value(owner, row)) for row in rows}

    def encrypt_value(
        self, key: EncryptionKey | None, owner: Sequence[str], name: str, exact_name: str | None, value: str
    ) -> str:
        return key.encrypt_text(value, _place_of_value(owner, name, exact_name)) if key else value

    def decrypt_value(self, owner: Sequence[str], row: StateRow) -> str:
        is_encrypted = row.value.startswith(ENCRYPTED_START)
        if not is_encrypted and self.keyring.accept_clear:
            return row.value
        with contextlib.suppress(Altered):
            return self.keyring.decrypt_text(row.value, _place_of_value(owner, row.name, row.exact_name))
        what = f"The state key {row.name!r} of {owner}"
        if not is_encrypted:
            self.keyring.require_clear_allowed(what)
        raise altered(what)

    def state_name(self, row: StateRow) -> str:
        return row.name if row.exact_name is None else str(loads(row.exact_name))


def _place_of_event(owner: Sequence[str], seq: int, row: EventRow) -> str:
    """What an encrypted value is bound to: its row, and which columns are set, so that none is emptied unnoticed."""
    unset = row.output is None, row.content is None, row.actions is None, row.error_message is None, not row.overflow
    return "\0".join([*owner, row.id, str(seq), _AS_DIGITS[unset]])


def _place_of_value(owner: Sequence[str], name: str, exact_name: str | None) -> str:
    return "\0".join([*owner, name, exact_name or "", "state"])


def _take_text(rest: Document, name: str) -> str | None:
    """Removes the field from `rest`. A text that its column cannot hold exactly stays there, for the overflow."""
    value = rest.pop(name, None)
    if value is None:
        return None
    if (shown := for_text_column(value)) != value:
        rest[name] = value
    return shown


def _take_json(rest: Document, name: str) -> str | None:
    value = rest.pop(name, None)
    return None if value is None else dumps(value)
