"""Takes large inline data out of an event's content, and puts it back.

In the stored content, `{"attachment": SHA256, "size": BYTES}` stands where the base64 text would. A valid event has
nothing but text there, so no value of a user's can be taken for it.
"""

import base64
import contextlib
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from google.genai import types

from session_store.events.documents import Document
from session_store.events.jsontext import dumps, loads

# The bytes of attachments, by their SHA-256.
Attachments = Mapping[str, bytes]
NO_ATTACHMENTS: Attachments = {}
# Content without this text has no attachment.
REFERENCE_START = '"data":{"attachment":"'


def numbering_large_data(holder: Any, min_bytes: int, taken: list[bytes]) -> Any:
    """A copy of a `Content` in which each large blob has its place in `taken` for its data. That spares the base64."""

    def numbered(part: Any) -> Any:
        blob, changes = getattr(part, "inline_data", None), {}
        is_blob = isinstance(blob, types.Blob | types.FunctionResponseBlob)
        if is_blob and blob and type(blob.data) is bytes and len(blob.data) >= min_bytes:
            taken.append(blob.data)
            changes["inline_data"] = blob.model_copy(update={"data": len(taken) - 1})
        if response := getattr(part, "function_response", None):
            changes["function_response"] = numbering_large_data(response, min_bytes, taken)
        return part.model_copy(update=changes) if changes else part

    if not isinstance(holder, types.Content | types.FunctionResponse) or not isinstance(holder.parts, list):
        return holder
    before = len(taken)
    parts = list(map(numbered, holder.parts))
    return holder.model_copy(update={"parts": parts}) if len(taken) > before else holder


def with_data(holder: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a content's document with each blob's data changed, also in the parts of a function response."""

    def changed(part: Any) -> Any:
        if isinstance(part, dict) and isinstance(blob := part.get("inline_data"), dict) and "data" in blob:
            part = part | {"inline_data": blob | {"data": change(blob["data"])}}
        if isinstance(part, dict) and "function_response" in part:
            part = part | {"function_response": with_data(part["function_response"], change)}
        return part

    parts = holder.get("parts") if isinstance(holder, dict) else None
    return holder | {"parts": list(map(changed, parts))} if isinstance(parts, list) else holder


def detach(content: Document, min_bytes: int) -> tuple[str, Attachments]:
    """The text to store, and the bytes that it refers to.

    The data of a blob may be bytes, or base64 as in a copied or an imported event.
    """
    found: dict[str, bytes] = {}

    def reference(data: Any) -> Any:
        raw = _decoded(data) if type(data) is str and len(data) >= min_bytes else data
        if type(raw) is not bytes or len(raw) < min_bytes:
            return data
        found[digest := hashlib.sha256(raw).hexdigest()] = raw
        return {"attachment": digest, "size": len(raw)}

    return dumps(with_data(content, reference)), found


def _decoded(text: str) -> bytes | None:
    """None unless encoding the bytes again gives this very text."""
    with contextlib.suppress(ValueError):
        if as_text(raw := base64.urlsafe_b64decode(text)) == text:
            return raw
    return None


def as_text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode()


def references_in(content: str) -> dict[str, int]:
    """The size of each attachment, by its SHA-256."""
    sizes: dict[str, int] = {}

    def note(data: Any) -> None:
        if type(data) is dict:
            sizes[data["attachment"]] = data["size"]

    with_data(loads(content), note)
    return sizes


def attach(content: str, found: Attachments, form: Callable[[bytes], Any]) -> Document:
    """The content's document, with each attachment in this form."""
    document: Document = with_data(loads(content), lambda d: form(found[d["attachment"]]) if type(d) is dict else d)
    return document
