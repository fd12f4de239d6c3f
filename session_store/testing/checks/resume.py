"""What resume needs from a stored event, and what users see when it is lost."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from google.adk.events import Event

from session_store.testing.support.check import Check, CheckGroup
from session_store.testing.support.comparing import as_plain, differences, join_problems
from session_store.testing.support.events import BASE_TIMESTAMP, PlainEvent, message, numbered_event
from session_store.testing.support.expectations import CheckFailed, expect
from session_store.testing.support.probe import Probe


@dataclasses.dataclass(frozen=True)
class ResumeNeed:
    """An event field that resume reads, what users see if it is lost, and values with which to test it."""

    field: str
    effect: str
    samples: list[Any]
    explains: Callable[[PlainEvent, PlainEvent], bool] = lambda sent, loaded: True
    """Whether `effect` describes a difference in this field between these two events."""

    def read(self, event: PlainEvent) -> Any:
        return functools.reduce(operator.getitem, self.field.split("."), event)

    def event_with(self, index: int, sample: Any) -> Event:
        fields = numbered_event(index).model_dump()
        *parents, name = self.field.split(".")
        functools.reduce(operator.getitem, parents, fields)[name] = sample
        return Event.model_validate(fields)

    def losses(self, sent: PlainEvent, loaded: PlainEvent) -> Iterator[str]:
        before, after = self.read(sent), self.read(loaded)
        for difference in differences(before, after, self.field):
            gone = after is None or (before and after in ("", {}, []))
            yield f"{self.field} was not stored" if gone else difference


_STARTS_OVER = "every workflow starts over: side effects repeat and the question is asked again"
_SUMMARISED_AGAIN = "history is summarised again"
_COMPACTION = {
    "start_timestamp": BASE_TIMESTAMP,
    "end_timestamp": BASE_TIMESTAMP + 1,
    "compacted_content": message("summary"),
}
_FALSY_OUTPUT = ResumeNeed(
    "output",
    "joins get None in place of 0, False, '', [] or {}",
    [0, False, "", [], {}, 0.0],
    explains=lambda sent, _: not sent["output"],
)

RESUME_NEEDS = {
    need.field: need
    for need in (
        ResumeNeed("node_info.path", _STARTS_OVER, ["order@1/approve@2"]),
        ResumeNeed("invocation_id", _STARTS_OVER, ["e-first", "e-second"]),
        ResumeNeed(
            "node_info.output_for",
            "a parent node that used run_node(use_as_output=True) runs again",
            [["order@1/parent@1/child@1", "order@1/parent@1"]],
        ),
        ResumeNeed("node_info.message_as_output", "a plain-text LLM node yields None after a restart", [True]),
        ResumeNeed(
            "output",
            "joins get None, typed nodes fail validation, dynamic children run again and workers skip items",
            [{"total": 12.5, "lines": [{"note": None}]}, ["a", 1], "text", "null", "12", 7, True],
            explains=lambda sent, _: bool(sent["output"]),
        ),
        ResumeNeed(
            "actions.route",
            "the run stops silently, or takes the default route",
            ["approve", True, False, 1, 0, "1", "true", ["a", 2, True], []],
        ),
        ResumeNeed("isolation_scope", "a task sub-agent's result never gets back to the coordinator", ["call-1"]),
        ResumeNeed("branch", "a sub-agent's tool results leak into its parent's prompt", ["parent.child@1"]),
        ResumeNeed("long_running_tool_ids", "a long-running tool in a workflow runs again", [{"call-1", "call-2"}]),
        ResumeNeed(
            "actions.agent_state",
            "a resumed SequentialAgent skips its remaining agents",
            [{"current_sub_agent": "second"}, {}],
        ),
        ResumeNeed("error_code", "a failed node counts as finished and is never retried", ["TimeoutError"]),
        ResumeNeed("author", "earlier replies are forgotten, tools run again and chat history is gone", ["user"]),
        ResumeNeed("content", "questions, replies and chat history are gone", [message("hello", "user")]),
        ResumeNeed("actions.rewind_before_invocation_id", "a rewind leaves the history in place", ["e-first"]),
        ResumeNeed("actions.state_delta", "a rewind leaves the state in place", [{"step": 1, "cleared": None}]),
        ResumeNeed("actions.compaction", _SUMMARISED_AGAIN, [_COMPACTION]),
        ResumeNeed(
            "timestamp",
            _SUMMARISED_AGAIN,
            [BASE_TIMESTAMP, BASE_TIMESTAMP + 0.5],
            # Rounding to microseconds does no harm.
            explains=lambda sent, loaded: abs(sent["timestamp"] - loaded["timestamp"]) >= 1e-6,
        ),
    )
} | {"falsy_output": _FALSY_OUTPUT}

_NO_CONTENT = "finished nodes run again, and a rewind is ignored"
_SHUFFLED = "resume fails with 'Replay divergence', stops silently or repeats nodes, and prompts are shuffled"

resume = CheckGroup("resume")


async def _expect_kept(need: ResumeNeed, probe: Probe) -> None:
    events = [need.event_with(index, sample) for index, sample in enumerate(need.samples)]
    sent = as_plain(events)
    loaded = as_plain((await probe.stored(*events)).events)
    expect("the number of events", len(loaded), len(sent))
    # Pair events by id where possible, so that a wrong order fails only `resume.append_order`.
    by_id = {event["id"]: event for event in loaded}
    pairs = [(event, by_id.get(event["id"], in_place)) for event, in_place in zip(sent, loaded, strict=True)]
    if problems := list(dict.fromkeys(loss for pair in pairs for loss in need.losses(*pair))):
        raise CheckFailed(join_problems(problems))


resume.extend(
    Check(f"resume.{name}", "required", need.effect, functools.partial(_expect_kept, need))
    for name, need in RESUME_NEEDS.items()
)


@resume.required("events_without_content", _NO_CONTENT)
async def events_without_content(probe: Probe) -> None:
    events = [numbered_event(0, content=None, output="done"), numbered_event(1, content=None, delta={"a": 1})]
    if len((await probe.stored(*events, numbered_event(2, content=None))).events) != 3:
        raise CheckFailed("events without content were not stored")


@resume.required("append_order", _SHUFFLED)
async def append_order(probe: Probe) -> None:
    ids = list("dafbec")
    loaded = await probe.stored(*(numbered_event(index, id=name) for index, name in enumerate(ids)))
    if (order := [event.id for event in loaded.events]) != ids:
        raise CheckFailed(f"the append order was not kept: events {ids} came back as {order}")


def explain_losses(appended: list[PlainEvent], loaded: list[PlainEvent]) -> list[str]:
    """Why a run went wrong, as far as the stored events show it."""
    by_id = {event["id"]: event for event in loaded}
    sent_ids = [event["id"] for event in appended]
    found = {}
    if len(appended) == len(loaded) and by_id.keys().isdisjoint(sent_ids):
        # The service gives events ids of its own.
        by_id = dict(zip(sent_ids, loaded, strict=True))
    elif [name for name in sent_ids if name in by_id] != [name for name in by_id if name in sent_ids]:
        found[_SHUFFLED] = "the append order was not kept"
    for sent in appended:
        if sent["id"] not in by_id:
            if sent["content"] is None:
                found.setdefault(_NO_CONTENT, "events without content were not stored")
            else:
                found.setdefault("the run cannot be rebuilt", "appended events were not stored")
            continue
        stored = by_id[sent["id"]]
        for need in RESUME_NEEDS.values():
            if need.explains(sent, stored):
                for loss in need.losses(sent, stored):
                    found.setdefault(need.effect, loss)
    return [f"{loss}, so {effect}" for effect, loss in found.items()]
