"""One attempt's journal: it records each step that finishes, and answers for those that an earlier attempt finished."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, Protocol

from google.adk.events.event import Event
from google.adk.sessions.session import Session

from session_store.intercept.places import Place, PlaceKind, Work, here, in_words, within
from session_store.runs.recovery import unanswered_calls, values
from session_store.runs.recovery.changes.contents import snapshot
from session_store.runs.recovery.changes.state import TrackedState
from session_store.runs.recovery.failures import positions_to_undo
from session_store.runs.recovery.history import SessionHistory
from session_store.runs.recovery.invocation_memory import InvocationMemory
from session_store.runs.recovery.notes import NotedCalls
from session_store.runs.recovery.order import Order, addresses_above
from session_store.runs.recovery.outcomes import STARTS_OTHERS, Outcomes
from session_store.runs.recovery.outline import Outline
from session_store.runs.recovery.records import LineKind, Pending, Recorded
from session_store.runs.recovery.timeouts import NodeTimeout
from session_store.runs.recovery.values import NotKept, UnknownClass
from session_store.storage.runs.run_rows import DOES_NOT_FIT
from session_store.telemetry import tracing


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
        self._outcomes = Outcomes(
            self.pending, self.order, self.history, self.encode, self.decode, lambda: host.is_stopped
        )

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
        self.pending.add(LineKind.UNDO, positions_to_undo(self.order.lines, self._outcomes.errors, error))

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
        if place.kind not in STARTS_OTHERS:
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
        with _Running(place):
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
                self._outcomes.errors.append((timeout.position, error))
            raise
        finally:
            del self._timeouts[address]

    # Steps

    async def perform(self, work: Work) -> AsyncGenerator[Any, None]:
        place = work.place
        place.invocation = work.invocation
        with _Running(place):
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
            items = self._outcomes.run(work) if position is None else self._outcomes.give_again(work, position)
            async with contextlib.aclosing(items):
                async for item in items:
                    yield item
            await self._leave(place)
        work.on_finished()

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


class _Running:
    """Counts a node or an agent among those that run right below its parent."""

    def __init__(self, place: Place) -> None:
        assert place.parent
        self._outer, self._count = place.parent, place.kind in STARTS_OTHERS

    def __enter__(self) -> None:
        self._outer.running += self._count
        self._outer.has_run_several |= self._outer.running > 1

    def __exit__(self, *_: object) -> None:
        self._outer.running -= self._count
