"""One attempt's journal: it records each step that finishes, and answers for those that an earlier attempt finished."""

import asyncio
import bisect
import contextlib
import enum
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, Protocol

from google.adk.events.event import Event
from google.adk.sessions.session import Session

from session_store.adk import steps as private
from session_store.intercept.places import Place, PlaceKind, Work, here, in_words, within
from session_store.runs.recovery import unanswered_calls, values
from session_store.runs.recovery.changes.contents import snapshot
from session_store.runs.recovery.changes.effects import Effects, effects_of, restore, state_of
from session_store.runs.recovery.changes.state import TrackedState
from session_store.runs.recovery.failures import positions_to_undo
from session_store.runs.recovery.history import SessionHistory
from session_store.runs.recovery.invocation_memory import InvocationMemory
from session_store.runs.recovery.notes import NotedCalls
from session_store.runs.recovery.order import Order, addresses_above
from session_store.runs.recovery.outline import Outline
from session_store.runs.recovery.records import LineKind, Pending, Recorded
from session_store.runs.recovery.timeouts import NodeTimeout
from session_store.runs.recovery.values import NotKept, UnknownClass
from session_store.storage.runs.run_rows import DOES_NOT_FIT
from session_store.telemetry import tracing

_STARTS_OTHERS = (PlaceKind.NODE, PlaceKind.AGENT)


class Ending(enum.StrEnum):
    RETURNED = "returned"
    RAISED = "raised"
    # It was cancelled, or its consumer stopped reading.
    STOPPED = "stopped"


class JournalHost(Protocol):
    """The attempt that a journal belongs to. What stops the attempt returns the error to raise."""

    @property
    def is_stopped(self) -> bool: ...

    async def store(self) -> None: ...

    async def before_work(self, place: Place) -> None:
        """Raises if the run may start no further step."""

    async def read_memory(self, invocation_id: str) -> str | None: ...

    def stop_as_unfit(self, reason: str) -> BaseException:
        """Another replica's code may fit."""

    def stop_for_good(self, reason: str) -> BaseException: ...


class Journal:
    def __init__(
        self, host: JournalHost, runner: object, run: int, recorded: Recorded, outline: Outline, *, keep_secrets: bool
    ) -> None:
        self.run, self.root = run, Place(self, None, PlaceKind.RUN, "", "", runner)
        self._host, self._recorded, self._outline, self._keep_secrets = host, recorded, outline, keep_secrets
        self._loop, self.is_closed = asyncio.get_running_loop(), False
        self.pending = Pending(recorded.rows)
        self.order = Order(recorded, self.pending, lambda *line: self.history.restore(*line))
        self._notes = NotedCalls(recorded, self.pending, self.encode, self.decode)
        self.recall, self.remember = self._notes.recall, self._notes.remember
        self.history: SessionHistory = SessionHistory(
            recorded, self.pending, self.order, self.encode, self.decode, self._notes.keep_time_of
        )
        self.invocation_id: str | None = None
        # The invocation that the call resumes, if it brings no message.
        self.resumes: str | None = None
        self.memory = memory = InvocationMemory(recorded, self.pending, host.read_memory)
        self.has_finished_silently, self.note_silent_end = memory.has_finished_silently, memory.note_silent_end
        self.claim = memory.claim
        self._node_paths: set[str] = set()
        # Values that were not kept, and that ADK has read for an agent's next model call.
        self._lost_for: dict[Place, NotKept] = {}
        # Headers that were not kept, by the agent that has copied them for its model or for a toolset.
        self._lost_headers: dict[Place | None, NotKept] = {}
        # Those of the nodes that are running, by address.
        self._timeouts: dict[str, NodeTimeout] = {}
        # The errors that steps have raised, with the positions of their lines.
        self._errors: list[tuple[int, BaseException]] = []

    @property
    def is_over(self) -> bool:
        """Also on another event loop, as when a tool runs an agent on a thread. That is then part of the tool."""
        try:
            return self.is_closed or asyncio.get_running_loop() is not self._loop
        except RuntimeError:  # A plain thread.
            return False

    def encode(self, value: Any, of_the_state: dict[int, str] | None = None) -> Any:
        return values.Encoder(keep_secrets=self._keep_secrets, of_the_state=of_the_state).whole(value)

    def decode(self, data: Any, state: TrackedState | None = None, position: float = 0) -> Any:
        """Values of the `state` that were changed in place get the content that they had at this position."""
        into_state = None if state is None else functools.partial(state.restore_in_place, position)
        try:
            return values.Decoder(self._on_use_of_a_lost_value, self._may_copy_headers, into_state).decode(data)
        except UnknownClass as unknown:
            raise self._host.stop_as_unfit(f"The class {unknown} is gone, or has other fields") from None

    def _on_use_of_a_lost_value(self, what: str) -> BaseException:
        remedy = " To keep it, set keep_secrets=True" if what.startswith("the ") else " Use plain data or a model"
        return self._host.stop_for_good(f"It needs {what}, which the journal does not keep.{remedy}")

    def _may_copy_headers(self, headers: NotKept) -> bool:
        """Outside a step, they are of no account as long as the journal answers for the agent's model and tools."""
        place = here.get()
        if place is None or place.kind is not PlaceKind.AGENT:
            return False
        self._lost_headers[place] = headers
        return True

    def does_not_fit(self, place: Place, reason: str) -> BaseException:
        return self._host.stop_as_unfit(f"{DOES_NOT_FIT} at {in_words(place.address)}: {reason}")

    def require_all_passed(self, error: Exception | None = None) -> None:
        if address := self.order.first_unpassed():
            raise self.not_reached(address, error)

    def not_reached(self, address: str, error: Exception | None = None) -> BaseException:
        how = f"raises {type(error).__name__} before it reaches" if error else "does not reach"
        return self._host.stop_as_unfit(f"{DOES_NOT_FIT}: it {how} {in_words(address)}")

    def note_failure(self, error: BaseException) -> None:
        self.pending.add(LineKind.UNDO, positions_to_undo(self.order.lines, self._errors, error))

    # The start of a runner, and of a place

    def begin_invocation(self, place: Place, invocation: Any) -> None:
        session: Session = invocation.session
        if place.parent:
            # The events that finished steps give again have the first attempt's id.
            first_id = self._notes.as_in_the_first_attempt(place, "invocation", invocation.invocation_id)
            invocation.invocation_id = first_id
            session.state = self.history.tracked(session.state)
            session.state.on_lost_value = self._note_lost_value
            return
        if found := self._recorded.last(LineKind.FOUND):
            invocation.invocation_id = found[1]
        if self.resumes not in (None, invocation.invocation_id):
            raise self._host.stop_for_good(
                "This release of ADK would start the invocation over, and repeat its work. Use ADK 2.2 or later"
            )
        earlier = [event for event in session.events if event.invocation_id == invocation.invocation_id]
        if not found:
            found = [self.history.found_seq, invocation.invocation_id, self._outline.edges, tracing.current_trace()]
            self.pending.add(LineKind.FOUND, *found)
            self.pending.holds_up_effects = True
        elif missing := self._outline.missing_part(found[2], self._recorded.ordered, earlier):
            raise self._host.stop_as_unfit(f"{DOES_NOT_FIT}: it no longer has {missing}")
        elif found[2] != self._outline.edges:  # This code's nodes may be cut off in turn.
            self.pending.add(LineKind.FOUND, *found[:2], self._outline.edges, *found[3:])
            self.pending.holds_up_effects = True
        if key := self.history.lasting.key_in_doubt():
            raise self._host.stop_for_good(
                f"Steps side by side have changed the state's {key!r} in place, and it may hold the change of one that "
                "was cut off. Give each step a key of its own"
            )
        self.invocation_id = invocation.invocation_id
        paths = {event.node_info.path for event in earlier}
        self._node_paths = {*paths, *(above for path in paths for above in addresses_above(path))}
        if earlier:
            self.memory.inherit_from(invocation.invocation_id)
            unanswered_calls.repeat_under_their_ids(invocation)
        self.history.begin(session).on_lost_value = self._note_lost_value

    def _note_lost_value(self, place: Place, value: NotKept) -> str:
        """It is of no account if the model's answer is in the journal."""
        self._lost_for[place] = value
        return ""

    def has_started(self, address: str) -> bool:
        return self.order.position_of(LineKind.START, address) is not None

    def is_new_path(self, session: Any, node_path: str) -> bool:
        return self.history.is_own(session) and node_path not in self._node_paths

    def is_first_at(self, session: Any, node_path: str) -> bool:
        is_first = self.is_new_path(session, node_path)
        self._node_paths.add(node_path)
        return is_first

    async def _start(self, place: Place, input: Any) -> NotKept | None:
        """Returns a part of the input that was not kept, if there is one."""
        given, lost = (None, None) if input is None else values.digest(input)
        position = self.order.position_of(LineKind.START, place.address)
        await self.order.until(position)
        if position is None:
            # ADK calls `after_agent_callback` when it is cancelled. A later attempt does not come there at this point.
            if not self._host.is_stopped:
                self.order.add(LineKind.START, place.address, [given, place.is_step])
            self.pending.holds_up_effects |= not self._is_foreseen(place)
        elif self.order.lines[position][3][0] != given:
            raise self.does_not_fit(place, "it is given another input")
        else:
            self.order.mark_passed(position)
        return lost

    def _is_foreseen(self, place: Place) -> bool:
        """Whether what is stored already shows that this place may start, and with what."""
        outer = place.parent
        assert outer
        if place.kind not in _STARTS_OTHERS:
            return place.kind is not PlaceKind.CALL
        if place.kind is PlaceKind.AGENT and outer.kind is PlaceKind.NODE and outer.name == place.name:
            return True
        may_swap = outer.has_run_several and outer.handover
        return not may_swap and self._outline.has(outer.name, place.name) and not outer.step

    async def before_call(self, place: Place, name: str, node_input: Any) -> str:
        call = place.child(PlaceKind.CALL, f"{name} {values.digest(node_input)[0]}")
        outcome = self.order.position_of(LineKind.OUTCOME, place.address)
        if outcome is not None and not self.has_started(call.address):
            _, _, error = self.decode(self.order.lines[outcome][3]["last"])
            if error is not None:  # It had failed before it came this far, and ADK has then tried it again.
                raise error
        await self._start(call, None)
        place.calls += 1
        return f"{name} {place.calls}"

    async def after_call(self, place: Place) -> None:
        """What a step that was cut off does after its last stored call is new work."""
        is_cut_off = self.order.position_of(LineKind.OUTCOME, place.address) is None
        if place.is_step and is_cut_off and self.order.has_reached_all_below(place.address):
            await self.order.until()

    @contextlib.contextmanager
    def _running(self, place: Place) -> Iterator[None]:
        outer = place.parent
        assert outer
        counted = place.kind in _STARTS_OTHERS
        outer.running += counted
        outer.has_run_several |= outer.running > 1
        try:
            yield
        finally:
            outer.running -= counted

    async def _leave(self, place: Place) -> None:
        self.history.adopt(place)
        if place.kind in (PlaceKind.NODE, PlaceKind.RESULT):
            position = self.order.position_of(LineKind.LEFT, place.address)
            await self.order.until(position)
            if position is None:
                self.order.add(LineKind.LEFT, place.address, None)
            else:
                self.order.mark_passed(position)

    async def hand_over(self, place: Place, node: Awaitable[Any]) -> Any:
        try:
            context = await node
            if not context.error:  # A retry of the run lets it end anew.
                await self._leave(place)
        except asyncio.CancelledError:  # Sooner than in the first attempt, perhaps.
            if (position := self.order.position_of(LineKind.LEFT, place.address)) is not None:
                self.order.mark_passed(position)
            raise
        return context

    async def arrange(
        self, place: Place, events: AsyncGenerator[Event, None], input: Any
    ) -> AsyncGenerator[Event, None]:
        with self._running(place):
            async with contextlib.aclosing(within(place, events)) as each_event:
                await self._start(place, input)
                try:
                    async for event in each_event:
                        self.history.repeats.see(event, place)
                        yield event
                except asyncio.CancelledError:  # Sooner than in the first attempt, perhaps.
                    self.history.adopt(place)
                    raise
            await self._leave(place)

    async def with_timeout(self, address: str, seconds: float, node: Coroutine[Any, Any, None]) -> None:
        timeout = self._timeouts[address] = NodeTimeout(self.order, address, seconds)
        try:
            await timeout.run(node)
        except TimeoutError as error:
            if timeout.position is not None:
                self._errors.append((timeout.position, error))
            raise
        finally:
            del self._timeouts[address]

    # Steps

    async def perform(self, work: Work) -> AsyncGenerator[Any, None]:
        place = work.place
        place.invocation = work.invocation
        with self._running(place):
            lost = await self._start(place, work.input)
            if place.kind is PlaceKind.MODEL and place.parent:
                lost = self._lost_for.pop(place.parent, None)
            if place.kind in (PlaceKind.MODEL, PlaceKind.TOOL):
                lost = self._lost_headers.get(place.parent, lost)
            if place.kind is PlaceKind.NODE:
                await self.memory.claim_path(place)
            position = self.order.position_of(LineKind.END, place.address)
            if position is None:
                if lost is not None:
                    lost.use()
                timeout = self._timeouts.get(work.timeout)
                with timeout.paused() if timeout else contextlib.nullcontext():
                    await self._before_new_work(place)
            items = self._run(work) if position is None else self._give_again(work, position)
            async with contextlib.aclosing(items):
                async for item in items:
                    yield item
            await self._leave(place)

    async def _before_new_work(self, place: Place) -> None:
        # A step that had started others runs again at once, as the journal goes on inside it.
        if not self.order.has_lines_below(place.address):
            await self.order.until()
            await self.memory.read()
            pending = self.pending
            has_effects = place.kind is not PlaceKind.MODEL
            if pending.holds_up_steps or self.history.held_back or (pending.holds_up_effects and has_effects):
                await self._host.store()
        await self._host.before_work(place)

    async def before_code_execution(self, place: Place) -> None:
        await self._before_new_work(place)

    async def store(self) -> None:
        if self.order.is_passed:
            await self._host.store()

    async def _run(self, work: Work) -> AsyncGenerator[Any, None]:
        place = work.place
        early: list[Any] = []
        held: list[Any] = []
        error: BaseException | None = None
        given: set[str] = set()
        try:
            async with contextlib.aclosing(within(place, work.run())) as items:
                async for item in self.history.in_place.in_slices(place, items):
                    given.update([item.id] if work.yields_events else ())
                    is_held = bool(held) or work.is_last(item)
                    if work.yields_events:
                        self.history.repeats.see(item, place, keeps_its_id=is_held and not place.is_in_a_tool)
                    if is_held:
                        held.append(item)
                        continue
                    if not item.partial:
                        if work.yields_events and item.actions.state_delta and (state := state_of(work)) is not None:
                            state.note_event(place, item.actions.state_delta)
                        so_far, changes = effects_of(work, has_ended=False)
                        early.append([len(self.order.lines), self.encode([item, so_far], changes.in_place)])
                    yield item
        except (asyncio.CancelledError, GeneratorExit):
            self._end(work, Ending.STOPPED, early)
            raise
        except Exception as raised:
            error = raised
        position = self.order.position_of(LineKind.OUTCOME, place.address)
        await self.order.until(position)
        if position is None:
            ending = Ending.RETURNED if error is None else Ending.RAISED
            position = self._end(work, ending, early, held, error, self._unstored_events_below(work, given))
        else:
            self._effects_at_the_end(work)
            held, error = self._finish_again(work, position)
        for item in held:
            yield item
        if error is not None:
            self._errors += [] if position is None else [(position, error)]
            raise error

    def _unstored_events_below(self, work: Work, given: set[str]) -> list[Event]:
        """Those of the nodes that a step has started inside an `AgentTool`, and the summaries of its agents there.

        A recovery does not run these nodes again, but their events change state, and are in later prompts.
        """
        place, session = work.place, work.invocation and work.invocation.session
        if session is None or self.history.is_own(session) or not _has_started_others(place):
            return []
        repeats = self.history.repeats
        return [each for each in session.events if each.id not in given and repeats.is_from_below(each, place.address)]

    def _end(
        self,
        work: Work,
        ending: Ending,
        early: list[Any],
        held: Sequence[Any] = (),
        error: BaseException | None = None,
        below: Sequence[Event] = (),
    ) -> int | None:
        place = work.place
        state = state_of(work)
        used = set(state.keys_used_by(place)) if state is not None else set()
        effects, changes = self._effects_at_the_end(work)
        fails_in_part = error is not None and not work.may_fail_as_a_whole and _has_started_others(place)
        must_run_again = place.running or fails_in_part
        if self._host.is_stopped or not self.order.is_passed or (must_run_again and ending is Ending.STOPPED):
            return None
        if must_run_again:
            effects.pop("invocation", None)  # Its model calls count again by themselves.
        if state is not None and used:  # Only now: a step that is cut off gives no state back.
            self.history.note_end(state, place, used, changes.values)
        self.pending.holds_up_steps = True
        last = self.encode([list(held), effects, error], changes.in_place)
        value = {"outcome": ending.value, "early": early, "last": last}
        if below:
            value["below"] = self.encode(list(below), changes.in_place)
        if not must_run_again and (inputs := self.history.inputs_left_below(place)):
            value["inputs"] = self.encode(inputs)
        return self.order.add(LineKind.OUTCOME if must_run_again else LineKind.END, place.address, value)

    def _effects_at_the_end(self, work: Work) -> Effects:
        effects = effects_of(work, has_ended=True)  # ADK looks at the state once more for this.
        self.history.in_place.release(work.place)
        return effects

    async def _give_again(self, work: Work, position: int) -> AsyncGenerator[Any, None]:
        place, recorded = work.place, self.order.lines[position][3]
        try:
            for after, data in recorded["early"]:
                await self.order.until(min(after, position))
                item, effects = self.decode(data, state_of(work), after - 0.5)
                self.history.see_again(item, place)
                restore(work, effects, after - 0.5)
                yield item
            await (self.order.forever() if recorded["outcome"] == Ending.STOPPED else self.order.until(position))
        except (asyncio.CancelledError, GeneratorExit):
            if recorded["outcome"] == Ending.STOPPED:
                self._finish_again(work, position)
            elif not self._host.is_stopped:
                self.does_not_fit(place, "it is cancelled, where it had finished")
            raise
        for event in self.decode(recorded.get("below", []), state_of(work), position):
            self.history.repeats.see(event, place)
            if event.actions.compaction:  # ADK shows it to nobody.
                bisect.insort(work.invocation.session.events, event, key=lambda each: each.timestamp)
            else:
                await private.emit(work.invocation, event)
        held, error = self._finish_again(work, position)
        for item in held:
            yield item
        if error is not None:
            self._errors.append((position, error))
            raise error

    def _finish_again(self, work: Work, position: int) -> tuple[list[Any], BaseException | None]:
        kind, _, _, recorded = self.order.lines[position]
        held, effects, error = self.decode(recorded["last"], state_of(work), position)
        for item in held if work.yields_events else ():
            self.history.repeats.see(item, work.place)
        if kind == LineKind.END:
            self.history.adopt(work.place)
            for time_before, event in self.decode(recorded.get("inputs", [])):
                self.history.put_input_back(work.place, time_before, event)
        restore(work, effects, position)
        self.order.mark_passed(position)
        return held, error

    # Events that ADK does not store, or shows to plugins

    def see_agents_input(self, place: Place, session: Session) -> None:
        self._notes.keep_time_of(place, session.events[-1])
        if self.history.is_own(session):
            self.history.note_input(place, len(session.events) - 1)

    def see_unstored(self, place: Place, event: Event) -> None:
        self.history.repeats.see(event, place)

    async def show_to_plugins(self, place: Place, invocation: Any, event: Event, show: Callable[[], Any]) -> Any:
        repeats = self.history.repeats
        repeats.see(event, place)
        if repeats.is_repeat(event):
            return None
        alike = repeats.likeness_of(event)
        if alike is None or self.history.is_own(invocation.session):
            before, changed = snapshot(event.actions.state_delta), await show()
            if snapshot(event.actions.state_delta) != before:
                repeats.note_edited(event)
            return changed
        # The events inside an `AgentTool` are never stored.
        if recalled := self.recall(place, alike):
            return recalled[0]
        self.remember(place, alike, changed := await show())
        return changed


def _has_started_others(place: Place) -> bool:
    return any(kind in _STARTS_OTHERS for kind, _ in place.counts)
