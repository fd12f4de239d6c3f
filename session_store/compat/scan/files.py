"""Applies the rules to the Python files under a path, without running them."""

import ast
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from session_store.compat.scan.rules import matches
from session_store.compat.scan.source import ParsedFile, mentions_adk
from session_store.errors import InvalidInputError

MAX_SOURCE_BYTES = 2**24
_INSTALLED_CODE = {"site-packages", "node_modules"}


@dataclass(frozen=True, order=True)
class SourceFinding:
    file: str
    line: int
    rule: str
    severity: str
    message: str
    remedy: str


@dataclass(frozen=True)
class ScanReport:
    files: int
    adk_files: int
    findings: list[SourceFinding]


def _python_files(path: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InvalidInputError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    if not path.is_dir():
        yield path
        return
    for folder, folders, names in os.walk(path, onerror=refuse):
        folders[:] = [
            name
            for name in folders
            if not (name.startswith(".") or name in _INSTALLED_CODE or os.path.exists(f"{folder}/{name}/pyvenv.cfg"))
        ]
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


def _parse(path: Path) -> ParsedFile | None:
    """Returns None for a file without ADK code, even if this Python cannot parse it."""
    if path.stat().st_size > MAX_SOURCE_BYTES:
        raise ValueError(f"it is larger than {MAX_SOURCE_BYTES >> 20} MiB")
    content = path.read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):
            # Given bytes, the parser honours a BOM or a coding line, as Python would.
            source = ParsedFile(ast.parse(content))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        if mentions_adk(content):
            raise
        return None
    return source if source.is_adk_code else None


def scan(paths: Iterable[Path]) -> ScanReport:
    files = dict.fromkeys(file for path in paths for file in _python_files(path))
    if not files:
        raise InvalidInputError("No .py file was found. Give the folder that holds your agents' source.")
    adk_files = 0
    findings: set[SourceFinding] = set()
    for path in files:
        try:
            if source := _parse(path):
                adk_files += 1
                findings |= {
                    SourceFinding(str(path), line, rule.label, rule.severity, rule.message, rule.remedy)
                    for line, rule in matches(source)
                }
        except (SyntaxError, ValueError, OSError, RecursionError, MemoryError) as error:
            cause = getattr(error, "msg", None) or getattr(error, "strerror", None) or str(error)
            message = f"Not scanned: {cause or 'it is nested too deeply'}."
            remedy = "Fix the file. If it needs a later Python than {}.{}, scan with that one.".format(
                *sys.version_info
            )
            line = getattr(error, "lineno", None) or 1
            findings.add(SourceFinding(str(path), line, "unreadable", "error", message, remedy))
    return ScanReport(len(files), adk_files, sorted(findings))
