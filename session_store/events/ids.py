"""Which texts can be ids, and what stands in an index for texts that cannot."""

import hashlib

from session_store.errors import InvalidInputError
from session_store.events.jsontext import for_text_column

# Four ids of this size fit an index entry of PostgreSQL and of InnoDB.
MAX_ID_BYTES = 512


def is_storable_id(value: object) -> bool:
    if isinstance(value, str) and value.isascii():
        return len(value) <= MAX_ID_BYTES and "\0" not in value
    return isinstance(value, str) and for_text_column(value) == value and len(value.encode()) <= MAX_ID_BYTES


def check_id(field: str, value: object) -> None:
    if not is_storable_id(value):
        remedy = (
            "Use a shorter or a plainer id" if isinstance(value, str) else f"It is {type(value).__name__}: give a str"
        )
        raise InvalidInputError(
            f"{field} must be text of at most {MAX_ID_BYTES} bytes in UTF-8 (128 characters of any script), "
            f"without NUL or half a surrogate pair. {remedy}."
        )


def hash_of(text: str) -> str:
    """A short key for a text of any length and content, such as the name of a state key."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()
