"""Encryption keys, and the form of an encrypted value. The cipher is AES-256-GCM from `cryptography`."""

import base64
import binascii
import hmac
import math
import os
import re
import time
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from session_store import last_read
from session_store.errors import EncryptionError, InvalidInputError

KEYS_VARIABLE = "SESSION_STORE_KEYS"
# Stands where a key's id would, for values that are not encrypted.
CLEAR = "clear"
KEY_ID_LENGTH = 12
# An encrypted value is the JSON array ["encrypted", KEY_ID, BASE64]. Clear JSON is stored without spaces, so no
# value of a user's can begin like this.
ENCRYPTED_START = '["encrypted", "'
_BETWEEN, _END = '", "', '"]'
_ID_START = len(ENCRYPTED_START)
_ID_END = _ID_START + KEY_ID_LENGTH
_DATA_START = _ID_END + len(_BETWEEN)
_NONCE_BYTES = 12
_KEY_FORM = re.compile(r"[A-Za-z0-9_-]{43}=?")
_WHERE_KEYS_GO = f"encryption_keys or {KEYS_VARIABLE}"


class MissingKeyError(EncryptionError):
    """The fault is this process's, and not the data's."""


class Altered(Exception):
    """A value fails its check. The caller knows where it stands, and says so in an `EncryptionError`."""


class EncryptionKey:
    """`place` says where a value is stored. It decrypts only with the same place."""

    def __init__(self, secret: bytes) -> None:
        def derived(purpose: str) -> bytes:
            return HKDF(SHA256(), 32, salt=None, info=f"adk-session-store {purpose}".encode()).derive(secret)

        self.id = derived("key id").hex()[:KEY_ID_LENGTH]
        self.cipher = AESGCM(derived("values"))
        self._for_names = derived("names")
        self.start = f"{ENCRYPTED_START}{self.id}{_BETWEEN}"

    def encrypt(self, data: bytes | memoryview, place: str) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self.cipher.encrypt(nonce, data, place.encode())

    def decrypt(self, stored: bytes, place: str) -> bytes:
        try:
            return self.cipher.decrypt(stored[:_NONCE_BYTES], memoryview(stored)[_NONCE_BYTES:], place.encode())
        except (InvalidTag, ValueError):
            raise Altered from None

    def encrypt_text(self, text: str, place: str) -> str:
        return f"{self.start}{binascii.b2a_base64(self.encrypt(text.encode(), place), newline=False).decode()}{_END}"

    def name_for(self, text: str) -> str:
        """A digest that nobody without the key can compute for a guess."""
        return hmac.digest(self._for_names, text.encode(), "sha256").hex()


class Keyring:
    """The keys of one service or command, if any, and what it has learned from the store's list of keys."""

    def __init__(self, keys: Sequence[EncryptionKey] = ()) -> None:
        self.by_id = {key.id: key for key in keys}
        self._decrypt_by_start = {key.start: key.cipher.decrypt for key in keys}
        self.first = keys[0] if keys else None
        # The first key, unless `rekey` has retired it.
        self.writing = self.first
        # Since when the store is known to be wholly encrypted.
        self._encrypted_since = math.inf
        self._follows_the_environment = False

    @property
    def accept_clear(self) -> bool:
        """A read that was under way when the first `rekey` ended may rightly have found clear text."""
        return last_read.asked_at.get() <= self._encrypted_since

    @accept_clear.setter
    def accept_clear(self, accepts: bool) -> None:
        self._encrypted_since = math.inf if accepts else min(self._encrypted_since, time.perf_counter())
        if not accepts:  # The task that has found this out is strict at once.
            last_read.asked_at.set(math.inf)

    @classmethod
    def parse(cls, given: Sequence[str | bytes] | str | None) -> "Keyring":
        """None stands for the environment's keys. Errors quote nothing."""
        source = "encryption_keys"
        if given is None:
            source, given = KEYS_VARIABLE, os.environ.get(KEYS_VARIABLE, "").strip() or ()
        listed = given.split(",") if isinstance(given, str) else given
        keyring = cls([_key(text, f"Key {number} of {source}") for number, text in enumerate(listed, start=1)])
        keyring._follows_the_environment = source == KEYS_VARIABLE
        return keyring

    def require_none_set_later(self) -> None:
        """Before a write. A `.env` file is often loaded only after the service has been made."""
        if self._follows_the_environment and not self.first and os.environ.get(KEYS_VARIABLE, "").strip():
            raise EncryptionError(
                f"{KEYS_VARIABLE} was set after this service was made, so it would store clear text. "
                "Set the variable, or load your .env file, before you make the service."
            )

    def get(self, key_id: str) -> EncryptionKey:
        if key := self.by_id.get(key_id):
            return key
        if not re.fullmatch(f"[0-9a-f]{{{KEY_ID_LENGTH}}}", key_id):
            raise Altered
        raise self.lacking([key_id])

    def lacking(self, key_ids: Sequence[str]) -> MissingKeyError:
        own = f"only {', '.join(self.by_id)}" if self.by_id else "no keys"
        return MissingKeyError(
            f"The store is encrypted with the key {' or '.join(key_ids)}, and this process has {own}. "
            f"Add that key to {_WHERE_KEYS_GO}."
        )

    def decrypt_text(self, stored: str, place: str) -> str:
        decrypt = self._decrypt_by_start.get(stored[:_DATA_START])
        if decrypt is None or not stored.endswith(_END):
            self.get(key_id_in(stored))
            raise Altered
        try:
            data = binascii.a2b_base64(stored[_DATA_START:-2], strict_mode=True)
            return decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], place.encode()).decode()
        except (InvalidTag, ValueError):
            raise Altered from None

    def require_clear_allowed(self, what: str) -> None:
        if not self.accept_clear:
            raise EncryptionError(
                f"{what} is in clear text, but the store is wholly encrypted. "
                "If you know who wrote it and trust it, run `session-store rekey URL`."
            )


def altered(what: str) -> EncryptionError:
    return EncryptionError(
        f"{what} fails its check: it was altered, or moved from another row. Restore it from a backup, or delete it."
    )


def key_id_in(start: str | None) -> str:
    """The id of the key that a stored value is under, or CLEAR. The first characters of the value are enough."""
    return start[_ID_START:_ID_END] if start and start.startswith(ENCRYPTED_START) else CLEAR


def new_key() -> str:
    return base64.urlsafe_b64encode(os.urandom(32)).decode()


def _key(given: object, what: str) -> EncryptionKey:
    text = given.decode("latin-1") if isinstance(given, bytes) else given
    if not isinstance(text, str) or not _KEY_FORM.fullmatch(text := text.strip()):
        raise InvalidInputError(f"{what} is not 32 bytes in URL-safe base64. `session-store new-key` makes one.")
    return EncryptionKey(base64.urlsafe_b64decode(text.rstrip("=") + "="))
