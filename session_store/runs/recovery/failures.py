"""Which lines of a failed run's journal a retry passes over, so that it goes on from the step that failed."""

from collections.abc import Iterable, Sequence

from session_store.runs.recovery.records import Line, LineKind


def positions_to_undo(
    lines: Sequence[Line], errors: Iterable[tuple[int, BaseException]], failure: BaseException
) -> list[int]:
    """All after the last step that succeeded. And before it, the failure itself and what that has stopped."""

    def outcome(line: Line) -> str | None:
        is_about_the_error = "_error_callback#" in line[1]
        return line[3]["outcome"] if line[0] == LineKind.END and not is_about_the_error else None

    after_last_success = max((n + 1 for n, line in enumerate(lines) if outcome(line) == "returned"), default=0)
    causes = _causes_of(failure)
    fatal = {position for position, error in errors if any(error is cause for cause in causes)}
    beside = range(min(fatal, default=after_last_success), after_last_success)
    stopped = [n for n in beside if n in fatal or outcome(lines[n]) == "stopped" or "_error_callback#" in lines[n][1]]
    return [*stopped, *range(after_last_success, len(lines))]


def _causes_of(failure: BaseException) -> list[BaseException]:
    causes = [failure]
    for error in causes:
        inner = [error.__cause__, error.__context__, getattr(error, "error", None), *getattr(error, "exceptions", ())]
        causes += [each for each in inner if isinstance(each, BaseException) and not any(each is c for c in causes)]
    return causes
