"""Watches the user's code in each step of a replay: which gaps it reads, and what it does to a recorded value."""

import asyncio
import collections
import contextlib
import contextvars
import copy
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from typing import Any, NamedTuple

from google.adk.events import Event
from google.adk.models.llm_response import LlmResponse
from google.adk.sessions import Session
from google.adk.workflow import NodeTimeoutError
from google.genai import types

from session_store.intercept.places import PassingJournal, Place, PlaceKind, Work, here, within
from session_store.replay.record import (
    RecordedTurn,
    copy_of,
)
from session_store.replay.stage import Stage
from session_store.replay.turns.comparing import Comparison
from session_store.replay.turns.gaps import Gap, WatchedState, steers
from session_store.testing.support.turns import without_ids

# That of the innermost node which has one.
_timeout: contextvars.ContextVar[asyncio.Timeout | None] = contextvars.ContextVar("session_store_limit", default=None)


class Assumptions(NamedTuple):
    """One way to fill in what the record lacks."""

    state: dict[str, Any]
    # Keys of a result's event that are left to the callbacks, and not set by the tool.
    withheld: frozenset[str] = frozenset()
    # Whether a text and the call right after it may be one answer of the model.
    joins_answers: bool = True
    # Whether texts came in pieces, for each of which the callbacks ran. No piece is stored.
    has_streamed: bool = False


class WatchingStage(Stage, PassingJournal):
    """It is the journal of its run, by which it sees where each step begins and ends."""

    def __init__(self, stored: Session, turn: RecordedTurn, comparison: Comparison, assumed: Assumptions) -> None:
        super().__init__(stored)
        self.state = WatchedState(turn, assumed.state, self.events)
        self.session = copy_of(stored, stored.events[: turn.start], self.state)
        self._turn, self._comparison, self.assumed = turn, comparison, assumed
        self._at_path: dict[str, list[Event]] = collections.defaultdict(list)
        for event in turn.events:
            self._at_path[without_ids(event.node_info.path)].append(event)
        # What the stand-in of each step has given: answers, or a result with its event.
        self._given: dict[Place, Any] = {}
        self._spread: set[Gap] = set()
        self._failed_tries: dict[str, int] = {}
        # What the record cannot show to be the same, although the run went on.
        self.unproven: list[str] = []
        # The keys of a result's event that a callback has changed again.
        self.rewritten: set[str] = set()
        self.has_arranged = self.may_have_streamed = False
        self.raised_at: dict[int, Place] = {}

    def _note_given(self, given: Any) -> None:
        if (place := here.get()) and place.step:
            self._given[place.step] = given

    def _write(self, state: Any, delta: dict[str, Any]) -> None:
        for key, value in copy.deepcopy(delta).items():
            state[key] = value
            self.state.set_gaps(key, ())

    async def _time_out_as_recorded(self, path: str) -> None:
        """A step that left no event was under way when the time of a node at or above it was up."""
        while path and (timeout := _timeout.get()):
            if any(event.error_code == NodeTimeoutError.__name__ for event in self._at_path.get(path, ())):
                timeout.reschedule(self._loop.time())
                await asyncio.Future()
            path = path.rpartition("/")[0]

    def begin_invocation(self, place: Place, invocation: Any) -> None:
        """Code may store the invocation's id, or something made from it."""
        ids = {invocation.invocation_id, self._turn.message.invocation_id}
        if place.parent is None and all(ids) and not any(each.invocation_id in ids for each in self.session.events):
            invocation.invocation_id = self._turn.message.invocation_id

    def recall(self, place: Place, what: Any) -> list[Any]:
        """A node that failed in the record is tried again without the wait."""
        return [True] if what[0] == "retry" and what[-1] < self._failed_tries.get(what[1], 0) else []

    async def with_timeout(self, address: str, seconds: float, node: Coroutine[Any, Any, None]) -> None:
        async with asyncio.timeout(seconds) as timeout:
            token = _timeout.set(timeout)
            try:
                await node
            finally:
                _timeout.reset(token)

    async def arrange(
        self, place: Place, events: AsyncGenerator[Event, None], input: Any
    ) -> AsyncGenerator[Event, None]:
        with self._noting_errors(place):
            async with contextlib.aclosing(within(place, events)) as each_event:
                async for event in each_event:
                    yield event

    @contextlib.contextmanager
    def _noting_errors(self, place: Place) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.raised_at.setdefault(id(error), place)
            if place.kind is PlaceKind.TOOL and self._given.get(place):
                self.state.depend(place, [_changed_result(place.name)])
            raise

    async def perform(self, work: Work) -> AsyncGenerator[Any, None]:
        place = work.place
        place.invocation = work.invocation
        arranges = place.kind in (PlaceKind.NODE, PlaceKind.CODE)
        reader = self.state.readers[place]
        if arranges and place.parent and (outer := place.parent.step):  # That code has chosen its input.
            self.state.depend(place, [gap for gap in self.state.readers[outer].gaps if gap.key is not None])
        try:
            with self._noting_errors(place):
                async with contextlib.aclosing(within(place, work.run())) as items:
                    async for item in items:
                        reader.is_code = not (arranges and place in self._given)
                        yield self._checked(work, item) if reader.is_code else item
        finally:
            reader.is_code = not (arranges and place in self._given)
            if arranges and reader.is_code:
                self.has_arranged = True
                self.state.depend(place, self._spread)
            self.state.note_end_of(place)

    def _checked(self, work: Work, item: Any) -> Any:
        """Notes how the user's code in a step has turned the run. What it did to a recorded value is undone."""
        step = work.place
        reader, given = self.state.readers[step], self._given.get(step)
        if step.kind is PlaceKind.MODEL:
            reader.has_steered |= step not in self._given
            answer = given.pop(0) if given else None
            if answer and any(isinstance(part, str) for part in _substance(answer)):
                self._add_pieces(work, answer)
            if answer and _substance(answer) != _substance(item):
                reason = f"a callback changes the answers of {answer.author}, and the record has them only as changed"
                self._leave_unproven(step, Gap(reason))
                return as_response(answer)
        elif step.kind is PlaceKind.TOOL and given and item:
            self._undo_after_tool(step, item, *given)
        elif isinstance(item, Event):
            is_own = step.kind is not PlaceKind.CODE or item.author == step.name
            if step.kind in (PlaceKind.NODE, PlaceKind.CODE):
                self.state.depend(step, self._spread)
                if item.output is not None and not self._gave_its_recorded_output(step, item):
                    self._spread |= reader.gaps  # It is the input of other nodes.
                for key in item.actions.state_delta if is_own else ():
                    self.state.set_gaps(key, reader.gaps)
            elif item.content and not self._comparison.has(item):
                reader.has_steered |= step.name != "after_agent_callback"
            turns = steers(item) or item.actions.route is not None
            reader.has_steered |= is_own and turns and not any(_turns_as(item, each) for each in self._turn.events)
        elif item is not None:  # A plugin answers for the whole run, or changes the message.
            reader.has_steered |= step.name == "before_run_callback"
        return item

    def _add_pieces(self, work: Work, answer: Event) -> None:
        """A callback that counts or collects answers has got further in the record if the model streamed."""
        invocation, delta = work.invocation, work.effects()["actions"].get("state_delta", {})
        if not (invocation.agent.after_model_callback or invocation.plugin_manager.plugins):
            return
        for key, recorded in answer.actions.state_delta.items():
            if key in delta and key in self.state.readers[work.place].keys and _has_grown(delta[key], recorded):
                self.may_have_streamed = True
                if self.assumed.has_streamed:
                    self.unproven.append(f"a callback adds to {key!r} for each piece of an answer, and none is stored")
                    self._write(self.state, {key: recorded})
                    delta[key] = dict.get(self.state, key)

    def _gave_its_recorded_output(self, step: Place, event: Event) -> bool:
        recorded = self._at_path.get(without_ids(getattr(step.subject, "node_path", "")), ())
        return any(self._comparison.are_alike(each.output, event.output) for each in recorded)

    def _leave_unproven(self, step: Place, gap: Gap) -> None:
        self.unproven.append(gap.reason)
        self.state.depend(step, [gap])

    def _undo_after_tool(self, step: Place, event: Event, recorded: Event, result: types.FunctionResponse) -> None:
        reader, delta = self.state.readers[step], event.actions.state_delta
        for each in event.get_function_responses():
            if not self._comparison.are_alike(each.response, result.response):
                self._leave_unproven(step, _changed_result(step.name))
                each.response = copy.deepcopy(result.response)
        reader.has_steered |= steers(event) and not steers(recorded)
        for key, value in recorded.actions.state_delta.items():
            gap = after_the_tool(key)
            if gap in reader.gaps and delta.get(key, value) != value:
                self.rewritten.add(key)
                self.unproven.append(gap.reason)
                self._write(self.state, {key: value})
                delta[key] = copy.deepcopy(value)
            elif self.state.gaps_of(key) == {gap}:  # Later steps see it as the callbacks left it.
                self.state.set_gaps(key, ())
        reader.gaps -= {after_the_tool(key) for key in recorded.actions.state_delta if key not in self.rewritten}

    async def show_to_plugins(self, place: Place, invocation: Any, event: Event, show: Callable[[], Any]) -> Any:
        is_recorded, before = not event.partial and self._comparison.has(event), copy.deepcopy(event.content)
        changed = await show()
        if is_recorded and not self._comparison.has(changed or event):
            self.unproven.append("a plugin changes events, and the record has them only as changed")
            (changed or event).content = before
        return changed


def after_the_tool(key: str) -> Gap:
    return Gap(f"a callback changes the state key {key!r} after a tool, and the record has only the sum")


def _changed_result(tool: str) -> Gap:
    return Gap(f"a callback works on the results of {tool}, and the record has them only as it left them")


def _turns_as(event: Event, other: Event) -> bool:
    names = ("escalate", "transfer_to_agent", "route")
    return event.author in ("", other.author) and all(
        getattr(event.actions, name) == getattr(other.actions, name) for name in names
    )


def _has_grown(now: Any, recorded: Any) -> bool:
    if type(now) is not type(recorded):
        return False
    return len(now) < len(recorded) if isinstance(now, list | str) else type(now) in (int, float) and now < recorded


def as_response(answer: Event) -> LlmResponse:
    given = {name: value for name in LlmResponse.model_fields if (value := getattr(answer, name)) is not None}
    return LlmResponse.model_construct(**copy.deepcopy(given))


def _substance(answer: LlmResponse) -> list[Any]:
    parts = (answer.content and answer.content.parts) or []
    return [(part.function_call.name, part.function_call.args) if part.function_call else part.text for part in parts]
