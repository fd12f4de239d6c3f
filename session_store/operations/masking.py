"""Hides credentials in what a command prints."""

import json
import re
from collections.abc import Iterator
from typing import Any

MASK = "<masked>"

# Every field of ADK's auth models is in one of these two sets. A test checks that.
SECRET_FIELDS = frozenset(
    {
        *("access_token", "refresh_token", "id_token", "client_secret", "code_verifier"),
        *("auth_code", "auth_response_uri", "api_key", "private_key", "private_key_id"),
        *("password", "token", "additional_headers"),
    }
)
CLEAR_FIELDS = frozenset(
    {
        *("function_call_id", "auth_config", "auth_scheme", "raw_auth_credential", "exchanged_auth_credential"),
        *("credential_key", "auth_type", "resource_ref", "http", "scheme", "credentials", "username"),
        # These go to the user's browser, in the address that starts a login.
        *("oauth2", "client_id", "auth_uri", "nonce", "state", "redirect_uri", "audience", "prompt"),
        *("expires_at", "expires_in", "code_challenge_method", "token_endpoint_auth_method"),
        *("service_account", "service_account_credential", "scopes", "use_default_credential", "use_id_token"),
        *("type_", "project_id", "client_email", "token_uri", "universe_domain"),
        *("auth_provider_x509_cert_url", "client_x509_cert_url"),
    }
)


def _folded(name: str) -> str:
    """One spelling for snake_case, camelCase and HTTP headers, without a prefix such as `user:`."""
    return name.rpartition(":")[2].replace("_", "").replace("-", "").lower()


# A name that ends in one of these is a secret too, as `github_access_token` and `rapt_token` are.
_SECRET_ENDINGS = (
    *map(_folded, SECRET_FIELDS),
    *("authorization", "cookie", "passwd", "passphrase", "secret", "secretkey", "accesskey"),
    # Of the Gemini API. A handle lets whoever has it continue a live session.
    *("apikeystring", "newhandle", "resumptionhandle"),
)
_HARMLESS_ENDINGS = ("pagetoken", "continuationtoken")
_IN_A_URL = re.compile(r"(?<=[?&#])([\w.-]{1,200})=([^\s&#\"'<>\\]+)")
_SECRET_ONLY_IN_A_URL = ("key", "code", "sig", "signature", "xgoogsignature", "xamzsignature")
# Each has the text before the secret as its one group.
_KNOWN_BY_THEIR_FORM = (
    re.compile(r"(://[^\s/:@\"']{0,200}:)[^\s/@\"']{1,1000}(?=@)"),
    re.compile(r"\b(Bearer )[\w.~+/=-]{16,}"),
    re.compile(r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)(?:[\w+/=\s\\:,]|-(?!-))+"),
)
# `error` holds only the reason why an auth request was dismissed.
_CLEAR = {*map(_folded, CLEAR_FIELDS), "error"}
_AUTH_REQUEST = "adk_request_credential"
# The state key that ADK generates for a credential. An application may store a plain token under it.
_GENERATED_KEY = re.compile(r"adk_(apiKey|http|oauth2|openIdConnect)_")
_JSON_START = re.compile(r'\{\s*"|\[\s*[{"]|"\{')
_QUOTED_KEY = re.compile(r"""(["'])([\w:.-]{1,200})\1\s*:\s*(?=["'])""")
_QUOTED_VALUE = re.compile(r""""(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?""", re.DOTALL)
# A failed parse takes time in proportion to its position in the text, so the number of tries is limited.
_MOST_FALSE_STARTS = 100
_DECODER = json.JSONDecoder(strict=False)


def masked(value: Any) -> Any:
    """A copy of plain data with MASK for each credential. Empty values and booleans are not masked."""
    return _Masker(set(_credential_keys(value))).value(value)


def _credential_keys(value: Any) -> Iterator[str]:
    """The state keys under which the auth requests in `value` keep their credentials."""
    left = [value]
    while left:
        if isinstance(each := left.pop(), dict):
            yield from (key for name in ("credential_key", "credentialKey") if isinstance(key := each.get(name), str))
            left += each.values()
        elif isinstance(each, list):
            left += each


def _is_secret(name: str) -> bool:
    return (folded := _folded(name)).endswith(_SECRET_ENDINGS) and not folded.endswith(_HARMLESS_ENDINGS)


def _hidden(value: Any) -> Any:
    return value if isinstance(value, bool) or value in (None, "", {}, []) else MASK


class _Masker:
    def __init__(self, credential_keys: set[str]) -> None:
        self._credential_keys = credential_keys

    def value(self, value: Any, under: str = "", in_credential: bool = False) -> Any:
        """ADK's credentials take extra fields, so inside one only the fields that are known to be harmless show."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list):
            return [self.value(item, "", in_credential) for item in value]
        if not isinstance(value, dict):
            return value
        in_credential = in_credential or any(map(_is_auth_type, (value.get("auth_type"), value.get("authType"))))
        result = {}
        for key, item in value.items():
            name = _folded(key)
            if under == "properties" and isinstance(item, dict) and item.keys() & {"type", "anyOf"}:
                result[key] = self.value(item, name, in_credential)  # A JSON Schema of a password is no secret.
            elif _is_secret(key) or (in_credential and name not in _CLEAR) or self._is_bare_token(under, key, item):
                result[key] = _hidden(item)
            elif key == "response" and value.get("name") == _AUTH_REQUEST:
                # In a workflow, the whole reply to an auth request may be just the key or token.
                result[key] = self.value(item, name, True) if isinstance(item, dict) else _hidden(item)
            else:
                result[key] = self.value(item, name, in_credential and name != "authscheme")
        return result

    def _is_bare_token(self, under: str, key: str, item: Any) -> bool:
        if (under, key) == ("sessionresumption", "handle"):
            return True
        if under not in ("state", "statedelta") or not isinstance(item, str):
            return False
        return key in self._credential_keys or bool(_GENERATED_KEY.match(key))

    def _text(self, text: str) -> str:
        """Masks JSON that is embedded in the text. JSON without a credential keeps its formatting."""
        pieces, done, place, false_starts = [], 0, 0, 0
        while false_starts < _MOST_FALSE_STARTS and (start := _JSON_START.search(text, place)):
            try:
                found, place = _DECODER.raw_decode(text, start.start())
                safe = self.value(found)
                shown = text[start.start() : place] if safe == found else json.dumps(safe, ensure_ascii=False)
            except ValueError:
                place, false_starts = start.start() + 1, false_starts + 1
                continue
            except RecursionError:
                return MASK
            pieces += [text[done : start.start()], shown]
            done = place
        return _without_known_forms(_without_quoted_secrets("".join([*pieces, text[done:]])))


def _is_auth_type(value: Any) -> bool:
    return isinstance(value, str) and _folded(value) in ("apikey", "http", "oauth2", "openidconnect", "serviceaccount")


def _without_known_forms(text: str) -> str:
    def parameter(found: re.Match[str]) -> str:
        is_secret = _is_secret(found[1]) or _folded(found[1]) in _SECRET_ONLY_IN_A_URL
        return f"{found[1]}={MASK}" if is_secret else found[0]

    for form in _KNOWN_BY_THEIR_FORM:
        text = form.sub(rf"\1{MASK}", text)
    return _IN_A_URL.sub(parameter, text)


def _without_quoted_secrets(text: str) -> str:
    """Masks what a JSON parser cannot read: JSON that was cut off, and a dict as Python prints it."""
    pieces, done = [], 0
    for key in _QUOTED_KEY.finditer(text):
        if key.start() >= done and _is_secret(key[2]) and (value := _QUOTED_VALUE.match(text, key.end())):
            quote = value[0][0]
            pieces += [text[done : key.end()], value[0] if value[0] == quote * 2 else f"{quote}{MASK}{quote}"]
            done = value.end()
    return "".join([*pieces, text[done:]])
