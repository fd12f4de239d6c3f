"""What a replay or a check found, grouped by cause."""

import dataclasses
import enum
from collections import Counter
from typing import Any

from session_store.terminal import printable

_MOST_GROUPS = 1000
_MOST_NAMED = 1000
_OTHER_CAUSES = "other causes, past the first thousand"


class Verdict(enum.StrEnum):
    """What became of one session. Of several, a session gets the one that is listed first."""

    FAILS = "would fail"
    REPEATS = "would repeat a finished node"
    ENDS_SILENTLY = "would end silently"
    ASKS_AGAIN = "asks again"
    DIFFERS = "differs"
    NOT_JUDGED = "not judged"
    RESUMES = "resumes"
    SAME = "same"


_ORDER = list(Verdict)
_GOOD = (Verdict.SAME, Verdict.RESUMES)


@dataclasses.dataclass(frozen=True)
class Finding:
    verdict: Verdict
    # Holds no stored value, so that sessions with one cause have one text.
    cause: str = ""
    details: tuple[str, ...] = ()
    turn: int | None = None


def worst(findings: list[Finding]) -> Finding:
    return min(findings, key=lambda finding: _ORDER.index(finding.verdict))


@dataclasses.dataclass(frozen=True)
class Result:
    """The verdict on one session.

    Attributes:
        app_name: The session's app.
        user_id: The session's user.
        session_id: The session.
        verdict: What became of it.
        cause: Its first difference, the node at which it resumes, or why it is not judged.
        details: Lines that show the difference. They hold stored values.
        turn: In a replay, the number of the user's message at which that happened, from 1.
    """

    app_name: str
    user_id: str
    session_id: str
    verdict: Verdict
    cause: str
    details: tuple[str, ...]
    turn: int | None


@dataclasses.dataclass
class Group:
    """Sessions with the same verdict and cause.

    Attributes:
        example: The first of them.
        count: How many there are.
        sessions: The app, user and id of the first thousand. Empty for those that are the same.
    """

    example: Result
    count: int = 0
    sessions: list[tuple[str, str, str]] = dataclasses.field(default_factory=list)


class DeployReport:
    """What `replay` or `check_resume` found.

    Args:
        strict: Whether a session that is not judged counts against `ok`.
    """

    def __init__(self, *, strict: bool = False) -> None:
        self._strict = strict
        self._groups: dict[tuple[Verdict, str], Group] = {}

    def _add(self, result: Result) -> None:
        if (result.verdict, result.cause) not in self._groups and len(self._groups) >= _MOST_GROUPS:
            result = dataclasses.replace(result, cause=_OTHER_CAUSES)
        group = self._groups.setdefault((result.verdict, result.cause), Group(result))
        group.count += 1
        if result.verdict is not Verdict.SAME and group.count <= _MOST_NAMED:
            group.sessions.append((result.app_name, result.user_id, result.session_id))

    @property
    def groups(self) -> list[Group]:
        """The worst verdict first, and within it the largest group."""
        return sorted(self._groups.values(), key=lambda group: (_ORDER.index(group.example.verdict), -group.count))

    @property
    def counts(self) -> dict[Verdict, int]:
        """How many sessions got each verdict."""
        counts: Counter[Verdict] = Counter()
        for group in self.groups:
            counts[group.example.verdict] += group.count
        return dict(counts)

    @property
    def ok(self) -> bool:
        """Whether no session is bad. Sessions that are not judged are bad under `strict`, or if there are no others."""
        verdicts = set(self.counts)
        if not self._strict and verdicts != {Verdict.NOT_JUDGED}:
            verdicts.discard(Verdict.NOT_JUDGED)
        return verdicts.issubset(_GOOD)

    def to_dict(self) -> dict[str, Any]:
        """The report as `--json` prints it.

        Returns:
            `ok`, `counts` and `groups`, as plain data.
        """
        return {"ok": self.ok, "counts": self.counts, "groups": list(map(dataclasses.asdict, self.groups))}

    def lines(self) -> list[str]:
        """The report as the commands print it.

        Returns:
            Its lines, with control characters escaped.
        """
        lines = []
        for group in self.groups:
            example = group.example
            if example.verdict is Verdict.SAME:
                continue
            turn = f", turn {example.turn}" if example.turn else ""
            lines += [
                f"{example.verdict.capitalize()} ({group.count:,}): {example.cause}",
                f"  Such as session {example.session_id!r} (app {example.app_name!r}, user {example.user_id!r}){turn}",
                *(f"    {line}" for line in example.details),
            ]
        totals = ", ".join(f"{verdict}: {count:,}" for verdict, count in self.counts.items())
        lines.append(f"Sessions: {sum(self.counts.values()):,}" + (f" ({totals})" if totals else ""))
        return list(map(printable, lines))
