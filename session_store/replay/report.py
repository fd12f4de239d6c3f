"""What a replay or a check found, grouped by cause."""

import dataclasses
import enum
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from session_store.terminal import printable

_MOST_GROUPS = 1000
_MOST_NAMED = 1000
CUT_OFF = "the recorded turn failed or was cut off"
_OTHER_CAUSES = "other causes, past the first thousand"


class Verdict(enum.StrEnum):
    """What became of a turn or a session. A session gets the first listed of those that its judged turns have."""

    FAILS = "would fail"
    REPEATS = "would repeat a finished node"
    ENDS_SILENTLY = "would end silently"
    ASKS_AGAIN = "asks again"
    DIFFERS = "differs"
    BLOCKED = "blocked"
    NOT_JUDGED = "not judged"
    RESUMES = "resumes"
    SAME = "same"


_ORDER = list(Verdict)
_GOOD = (Verdict.SAME, Verdict.RESUMES)


class Overrun(NamedTuple):
    """Today's code has only gone on past the record's end. That is no difference if the recorded turn was cut off."""

    invocation_id: str
    # The number of the session's events before the turn.
    start: int
    # The course that the code took. If a whole turn began so too, the last step is not new.
    course: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Finding:
    verdict: Verdict
    # Holds no stored value, so that sessions with one cause have one text.
    cause: str = ""
    details: tuple[str, ...] = ()
    turn: int | None = None
    overrun: Overrun | None = None
    # Of a turn that is the same: its nodes and routes, if no code of the user's has chosen them.
    course: tuple[str, ...] = ()


def worst(findings: Sequence[Finding]) -> Finding:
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
    """Sessions with the same verdict and cause. One with turns that are not judged is in a group for those too.

    Attributes:
        example: The first of them.
        count: How many there are.
        turns: In a replay, how many of their turns have this verdict and cause.
        sessions: The app, user and id of the first thousand. Empty for those that are the same.
    """

    example: Result
    count: int = 0
    turns: int = 0
    sessions: list[tuple[str, str, str]] = dataclasses.field(default_factory=list)


class DeployReport:
    """What `replay` or `check_resume` found.

    Args:
        strict: Whether a turn or a session that is not judged counts against `ok`.
    """

    def __init__(self, *, strict: bool = False) -> None:
        self._strict = strict
        self._groups: dict[tuple[Verdict, str], Group] = {}
        self._sessions: Counter[Verdict] = Counter()
        self._turns: Counter[Verdict] = Counter()

    def _add(self, session: tuple[str, str, str], findings: Sequence[Finding]) -> None:
        judged = [each for each in findings if each.verdict is not Verdict.NOT_JUDGED]
        first = worst(judged or findings)
        self._sessions[first.verdict] += 1
        self._turns.update(each.verdict for each in findings if each.turn)
        shown = {(each.verdict, each.cause): each for each in reversed(findings) if each.verdict is Verdict.NOT_JUDGED}
        for (verdict, cause), each in (shown | {(first.verdict, first.cause): first}).items():
            turns = sum(bool(other.turn) and (other.verdict, other.cause) == (verdict, cause) for other in findings)
            is_past_the_limit = (verdict, cause) not in self._groups and len(self._groups) >= _MOST_GROUPS
            turn = None if verdict is Verdict.SAME else each.turn
            result = Result(*session, verdict, _OTHER_CAUSES if is_past_the_limit else cause, each.details, turn)
            group = self._groups.setdefault((verdict, result.cause), Group(result))
            group.count += 1
            group.turns += turns
            if verdict is not Verdict.SAME and group.count <= _MOST_NAMED:
                group.sessions.append(session)

    @property
    def groups(self) -> list[Group]:
        """The worst verdict first, and within it the largest group."""
        return sorted(self._groups.values(), key=lambda group: (_ORDER.index(group.example.verdict), -group.count))

    @property
    def counts(self) -> dict[Verdict, int]:
        """How many sessions got each verdict. A session is not judged only if none of its turns is."""
        return {verdict: self._sessions[verdict] for verdict in Verdict if self._sessions[verdict]}

    @property
    def turn_counts(self) -> dict[Verdict, int]:
        """In a replay, how many turns got each verdict."""
        return {verdict: self._turns[verdict] for verdict in Verdict if self._turns[verdict]}

    @property
    def ok(self) -> bool:
        """Whether nothing is bad. What is not judged is bad under `strict`, or if nothing else was judged."""
        verdicts = {verdict for verdict, _ in self._groups}
        if not self._strict and verdicts != {Verdict.NOT_JUDGED}:
            verdicts.discard(Verdict.NOT_JUDGED)
        return verdicts.issubset(_GOOD)

    def to_dict(self) -> dict[str, Any]:
        """The report as `--json` prints it.

        Returns:
            `ok`, `counts`, `turn_counts` and `groups`, as plain data.
        """
        groups = list(map(dataclasses.asdict, self.groups))
        return {"ok": self.ok, "counts": self.counts, "turn_counts": self.turn_counts, "groups": groups}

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
        if set(self.counts) == {Verdict.NOT_JUDGED}:
            lines.append("Nothing was judged, so this does not pass.")
        lines += [_totals("Turns", self.turn_counts)] if self._turns else []
        lines.append(_totals("Sessions", self.counts))
        return list(map(printable, lines))


def _totals(what: str, counts: dict[Verdict, int]) -> str:
    each = ", ".join(f"{verdict}: {count:,}" for verdict, count in counts.items())
    return f"{what}: {sum(counts.values()):,}" + (f" ({each})" if each else "")
