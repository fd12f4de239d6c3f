"""What happened in one turn of a conversation, in a form in which two runs can be compared."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from session_store.testing.support.events import PlainEvent

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{12}4[0-9a-f]{19}\b")


def without_ids(text: str) -> str:
    """Replaces each UUID with a placeholder, since ADK draws those at random."""
    return _UUID.sub("<id>", text)


def comparable(value: Any, ignore: Collection[str]) -> Any:
    """A copy without the ignored keys and the generated ids."""
    if isinstance(value, dict):
        kept = {key: comparable(item, ignore) for key, item in value.items() if key not in ignore}
        masked: dict[str, Any] = {}
        for key, item in kept.items():
            name = without_ids(key)
            masked[f"{name} #{len(masked)}" if name in masked else name] = item
        return masked
    if isinstance(value, list):
        return [comparable(item, ignore) for item in value]
    return without_ids(value) if isinstance(value, str) else value


def parts_of(event: PlainEvent, field: str) -> list[Any]:
    """The values of one field, such as `text`, in those parts of the event that have it."""
    return [part[field] for part in (event["content"] or {}).get("parts") or [] if part[field] is not None]


def last_result(history: Sequence[PlainEvent]) -> Any:
    """The last output, or the last text, that did not come from the user."""
    for event in reversed(history):
        if event["output"] is not None:
            return event["output"]
        if event["author"] != "user" and (text := "".join(parts_of(event, "text"))):
            return text
    return None


@dataclasses.dataclass(frozen=True)
class TurnStep:
    """A node with its outputs, or a tool call with its arguments."""

    branch: str
    label: str
    data_name: str
    data: Any


def steps_of(turn: Sequence[PlainEvent]) -> list[TurnStep]:
    steps: list[TurnStep] = []
    last_node: dict[str, TurnStep] = {}
    for event in turn:
        if event["author"] == "user" or event["actions"]["agent_state"] or event["actions"]["end_of_agent"]:
            continue
        branch = without_ids(event["branch"] or "")
        label = "node " + without_ids(event["node_info"]["path"] or event["author"])
        if branch not in last_node or last_node[branch].label != label:
            last_node[branch] = TurnStep(branch, label, "outputs", [])
            steps.append(last_node[branch])
        if event["output"] is not None:
            last_node[branch].data.append(event["output"])
        steps += [
            TurnStep(branch, f"tool {call['name']}", "arguments", call["args"])
            for call in parts_of(event, "function_call")
        ]
    return steps


def steps_by_branch(
    expected: Sequence[PlainEvent], actual: Sequence[PlainEvent]
) -> Iterator[tuple[list[TurnStep], list[TurnStep]]]:
    """How parallel branches interleave depends on timing, so order can be compared only within a branch."""
    one, other = steps_of(expected), steps_of(actual)
    for branch in dict.fromkeys(step.branch for step in one + other):
        yield [step for step in one if step.branch == branch], [step for step in other if step.branch == branch]
