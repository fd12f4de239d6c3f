"""Finds the folders that stand at the repository's root and also ship in the wheel."""

from pathlib import Path
from typing import Literal


def bundled(folder: Literal["alembic", "schemas", "examples"]) -> Path:
    package = Path(__file__).parent
    in_wheel = package / "_bundled" / folder
    return in_wheel if in_wheel.is_dir() else package.parent / folder
