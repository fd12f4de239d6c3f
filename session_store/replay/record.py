"""Cuts a stored session into turns, and works out the state before each."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from google.adk.events import Event
from google.adk.sessions import Session

SHARED = ("app:", "user:")
# ADK writes these calls itself, in the agent's name.
_ADKS_REQUESTS = ("adk_request_confirmation", "adk_request_credential")


class StoredConversation(NamedTuple):
    session: Session
    # When each of its `user:` and `app:` keys was last written, where the source knows that.
    write_times: dict[str, float]


@dataclasses.dataclass
class RecordedTurn:
    number: int
    message: Event
    # What the run added after the message.
    events: list[Event]
    # How many of the session's events came before the message.
    start: int
    # The state before it, as far as the record shows it. Later turns change this dict.
    state: dict[str, Any]
    # Keys that the session writes later, each with its first value. It may have been created with another.
    unwritten: dict[str, Any]
    # The events of nodes that a tool has started, by their `id()`, each with the path of the tool's agent.
    inside_tools: dict[int, str]
    # The shared keys that nobody has written since before the turn.
    settled: Collection[str]

    def is_unknown(self, key: str) -> bool:
        """Another session may have changed a shared key, and no temporary one is stored. No key is ever removed."""
        is_shared = key.startswith(SHARED) and key in self.state and key not in self.settled
        return is_shared or key in self.unwritten or key.startswith("temp:")


def _is_message(event: Event) -> bool:
    """Some releases also store a node's input as the user's event."""
    return event.author == "user" and event.content is not None and not event.node_info.path


def is_a_failure(event: Event) -> bool:
    """Whether it stands for an exception. A model's answer may hold an error too, and the run then goes on."""
    is_a_models = event.finish_reason or event.usage_metadata or event.error_code == "UNKNOWN_ERROR"
    return bool(event.error_code) and event.content is None and not is_a_models


def is_answer(event: Event) -> bool:
    """Whether a model, or a callback in its place, gave it."""
    if event.content is None or event.author == "user":
        return event.author != "user" and bool(event.error_code) and not is_a_failure(event)
    parts = event.content.parts or []
    if parts and all(part.code_execution_result for part in parts):
        return False
    return not any(
        part.function_response or (part.function_call and part.function_call.name in _ADKS_REQUESTS) for part in parts
    )


def turns_of(conversation: StoredConversation) -> Iterator[RecordedTurn]:
    """Rewinds, compactions and writes from outside belong to no turn. Later turns find them in their history."""
    session, write_times = conversation
    for before, event in itertools.pairwise(session.events):
        if not event.invocation_id and (event.content or event.node_info.path):  # As a custom agent may give it.
            event.invocation_id = before.invocation_id
    unwritten: dict[str, Any] = {}
    for event in reversed(session.events):
        unwritten |= event.actions.state_delta
    state = {key: value for key, value in session.state.items() if key not in unwritten}
    starts = [place for place, event in enumerate(session.events) if _is_message(event)]
    with_a_message = {session.events[start].invocation_id for start in starts}
    applied, inside_tools = 0, _inside_tools(session.events)
    for number, (start, end) in enumerate(zip(starts, [*starts[1:], None], strict=False), start=1):
        for event in session.events[applied:start]:
            state |= event.actions.state_delta
            for key in event.actions.state_delta:
                unwritten.pop(key, None)
        applied, message = start, session.events[start]
        events = _of_the_run(message, session.events[start + 1 : end], with_a_message)
        settled = {key for key, time in write_times.items() if time < message.timestamp and key in state}
        state |= {key: session.state[key] for key in settled if key in session.state}
        yield RecordedTurn(number, message, events, start, state, unwritten, inside_tools, settled)


def _of_the_run(message: Event, following: list[Event], with_a_message: Collection[str]) -> list[Event]:
    """Early releases stored the result of parallel calls under a random invocation id."""
    following = [event for event in following if not (event.partial or event.actions.compaction)]
    own = [place for place, event in enumerate(following) if event.invocation_id == message.invocation_id]
    last = own[-1] if own else -1

    def is_stray(place: int, event: Event) -> bool:
        if event.author == "user" or event.content is None or event.invocation_id in with_a_message:
            return False
        return place < last or bool(event.get_function_responses())

    return [
        event
        for place, event in enumerate(following)
        if event.invocation_id == message.invocation_id or is_stray(place, event)
    ]


def _inside_tools(events: list[Event]) -> dict[int, str]:
    """Such a node runs below the agent while a call is open. A node that is itself the tool has the call's name."""
    found: dict[int, str] = {}
    open_calls: dict[tuple[str, str], set[str | None]] = {}
    for event in events:
        outer = path = event.node_info.path
        while "/" in outer:
            outer, _, child = outer.rpartition("/")
            if (names := open_calls.get((event.invocation_id, outer))) and child.partition("@")[0] not in names:
                found[id(event)] = outer
        if path and (calls := event.get_function_calls()):
            waits = event.long_running_tool_ids or ()
            open_calls[event.invocation_id, path] = {call.name for call in calls if call.id not in waits}
        elif path and event.get_function_responses():
            open_calls.pop((event.invocation_id, path), None)
    return found


def shows_a_cut(turn: RecordedTurn, *, waits_for_tools: bool) -> bool:
    """Whether the events themselves show that the turn failed, or was cut off."""
    events = turn.events
    said = [each for each in events if each.content or each.output is not None or each.error_code]
    if not said:
        return not any("/" in event.node_info.path for event in events)
    if said[-1].error_code and not said[-1].finish_reason:
        return True
    long_running = {id for event in events for id in event.long_running_tool_ids or ()}
    for last in {event.branch: event for event in said}.values():
        ends = last.output is not None or last.actions.escalate or last.is_final_response()
        # On 1.x, a resumable app ends its turn at the first result of a long-running tool.
        waits = waits_for_tools and any(result.id in long_running for result in last.get_function_responses())
        if not (ends or waits):
            return True
    return False


def ends_within_a_pass(turn: RecordedTurn, wanted: str) -> bool:
    """Whether this agent has followed the turn's last speaker in each earlier pass of a loop, and not in the last."""
    speakers = [author for author, _ in itertools.groupby(event.author for event in turn.events if event.content)]
    followers = [after for before, after in itertools.pairwise(speakers) if before == speakers[-1]]
    return set(followers) == {wanted} and speakers.count(wanted) < speakers.count(speakers[-1])


def was_followed_by_silence(turn: RecordedTurn, result: Event) -> bool:
    """Whether another agent speaks next after a tool's result. The model's answer was then empty, and not stored."""
    later = itertools.dropwhile(lambda event: event is not result, turn.events)
    if "/" in (path := result.node_info.path):  # Other nodes may run beside it on its branch.
        paths = [event.node_info.path for event in later if event.content or event.error_code or event.output]
        return paths.count(path) == 1 and not any(each.startswith(f"{path}/") for each in paths) and len(paths) > 1
    in_line = (event for event in later if f"{result.branch}.".startswith(f"{event.branch}.") or not event.branch)
    speakers = [event.author for event in in_line if event.content or event.error_code or event.output is not None]
    return len(speakers) > 1 and speakers[1] != result.author


def copy_of(session: Session, events: list[Event], state: dict[str, Any]) -> Session:
    return session.model_copy(update={"events": events, "state": state})


def tools_called_by(agent_name: str, events: list[Event]) -> dict[str, bool]:
    """By name, and whether each was long-running."""
    return {
        call.name: call.id in (event.long_running_tool_ids or ())
        for event in events
        if event.author == agent_name
        for call in event.get_function_calls()
        if call.name and not call.name.startswith("adk_request_")
    }
