"""What a step has changed besides giving its items: in the state, in its invocation, and in ADK's other objects."""

from typing import Any, NamedTuple

from session_store.intercept.places import Work
from session_store.runs.recovery.changes.state import ABSENT, Changes, TrackedState


class Effects(NamedTuple):
    # As the journal keeps them.
    recorded: dict[str, Any]
    changes: Changes


def state_of(work: Work) -> TrackedState | None:
    state = work.invocation and work.invocation.session.state
    return state if isinstance(state, TrackedState) else None


def effects_of(work: Work, *, has_ended: bool) -> Effects:
    recorded: dict[str, Any] = {"own": work.effects()}
    place, state = work.place, state_of(work)
    changes = Changes({}, {}) if state is None else state.changes_of(place, has_ended=has_ended)
    if state is not None and changes.values:
        recorded["stored events"] = state.stored_events()
        recorded["state"] = {key: value for key, value in changes.values.items() if value is not ABSENT}
        recorded["removed"] = dict.fromkeys(key for key, value in changes.values.items() if value is ABSENT)
    if has_ended and work.invocation and (place.model_calls or work.invocation.end_invocation):
        recorded["invocation"] = {"calls": place.model_calls, "ended": work.invocation.end_invocation}
    return Effects(recorded, changes)


def restore(work: Work, recorded: dict[str, Any], position: float) -> None:
    work.restore(recorded["own"])
    if "state" in recorded:
        values = recorded["state"] | dict.fromkeys(recorded["removed"], ABSENT)
        work.invocation.session.state.restore(work.place, values, recorded["stored events"], position)
    if of_invocation := recorded.get("invocation"):
        work.invocation.end_invocation |= of_invocation["ended"]
        for _ in range(of_invocation["calls"]):
            work.invocation.increment_llm_call_count()
