"""Finds encryption keys in the agents' `.env` files, which ADK's server loads only at an agent's first request."""

import os
from pathlib import Path

import dotenv

from session_store.errors import InvalidInputError
from session_store.events.encryption import KEYS_VARIABLE


def configured_keys(agents_dir: str | None) -> list[str] | None:
    """Those of the environment, or else of the files. None if there are none."""
    if in_environment := os.environ.get(KEYS_VARIABLE, "").strip():
        return in_environment.split(",")
    if not agents_dir or os.environ.get("ADK_DISABLE_LOAD_DOTENV", "").lower() in ("1", "true"):
        return None
    folder = Path(agents_dir).absolute()
    # For each agent, ADK takes the nearest file at or above its folder.
    above = next((each / ".env" for each in (folder, *folder.parents) if (each / ".env").is_file()), None)
    files = [*sorted(folder.glob("*/.env")), *filter(None, [above])]
    by_value = {_keys_in(file): file for file in files if file.is_file()}
    by_value.pop("", None)
    if len(by_value) > 1:
        raise InvalidInputError(
            f"{' and '.join(map(str, by_value.values()))} set {KEYS_VARIABLE} differently, but one service stores the "
            "sessions of all agents. Set it once, in the server's environment."
        )
    return next((value.split(",") for value in by_value), None)


def _keys_in(file: Path) -> str:
    return (dotenv.dotenv_values(file, encoding="utf-8-sig").get(KEYS_VARIABLE) or "").strip()
