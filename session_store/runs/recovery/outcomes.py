"""Records what a step gives and changes, and gives the same again in a later attempt."""

import asyncio
import bisect
import contextlib
import enum
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from google.adk.events.event import Event

from session_store.adk import steps as private
from session_store.intercept.places import Place, PlaceKind, Work, within
from session_store.runs.recovery.changes.effects import Effects, effects_of, restore, state_of
from session_store.runs.recovery.history import SessionHistory
from session_store.runs.recovery.order import Order
from session_store.runs.recovery.records import LineKind, Pending

STARTS_OTHERS = (PlaceKind.NODE, PlaceKind.AGENT)


class Ending(enum.StrEnum):
    RETURNED = "returned"
    RAISED = "raised"
    # It was cancelled, or its consumer stopped reading.
    STOPPED = "stopped"


class Outcomes:
    def __init__(
        self,
        pending: Pending,
        order: Order,
        history: SessionHistory,
        encode: Callable[..., Any],
        decode: Callable[..., Any],
        is_stopped: Callable[[], bool],
    ) -> None:
        self._pending, self._order, self._history = pending, order, history
        self._encode, self._decode, self._is_stopped = encode, decode, is_stopped
        # The errors that steps have raised, with the positions of their lines.
        self.errors: list[tuple[int, BaseException]] = []

    async def run(self, work: Work) -> AsyncGenerator[Any, None]:
        place = work.place
        early: list[Any] = []
        held: list[Any] = []
        error: BaseException | None = None
        given: set[str] = set()
        try:
            async with contextlib.aclosing(within(place, work.run())) as items:
                async for item in self._history.in_place.in_slices(place, items):
                    given.update([item.id] if work.yields_events else ())
                    is_held = bool(held) or work.is_last(item)
                    if work.yields_events:
                        self._history.repeats.see(item, place, keeps_its_id=is_held and not place.is_in_a_tool)
                    if is_held:
                        held.append(item)
                        continue
                    if not item.partial:
                        if work.yields_events and item.actions.state_delta and (state := state_of(work)) is not None:
                            state.note_event(place, item.actions.state_delta)
                        so_far, changes = effects_of(work, has_ended=False)
                        early.append([len(self._order.lines), self._encode([item, so_far], changes.in_place)])
                    yield item
        except (asyncio.CancelledError, GeneratorExit):
            self._end(work, Ending.STOPPED, early)
            raise
        except Exception as raised:
            error = raised
        position = self._order.position_of(LineKind.OUTCOME, place.address)
        await self._order.until(position)
        if position is None:
            ending = Ending.RETURNED if error is None else Ending.RAISED
            position = self._end(work, ending, early, held, error, self._unstored_events_below(work, given))
        else:
            self._effects_at_the_end(work)
            held, error = self._finish_again(work, position)
        for item in held:
            yield item
        if error is not None:
            self.errors += [] if position is None else [(position, error)]
            raise error

    def _unstored_events_below(self, work: Work, given: set[str]) -> list[Event]:
        """Those of the nodes that a step has started inside an `AgentTool`, and the summaries of its agents there.

        A recovery does not run these nodes again, but their events change state, and are in later prompts.
        """
        place, session = work.place, work.invocation and work.invocation.session
        if session is None or self._history.is_own(session) or not _has_started_others(place):
            return []
        repeats = self._history.repeats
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
        if self._is_stopped() or not self._order.is_passed or (must_run_again and ending is Ending.STOPPED):
            return None
        if must_run_again:
            effects.pop("invocation", None)  # Its model calls count again by themselves.
        if state is not None and used:  # Only now: a step that is cut off gives no state back.
            self._history.note_end(state, place, used, changes.values)
        self._pending.holds_up_steps = True
        last = self._encode([list(held), effects, error], changes.in_place)
        value = {"outcome": str(ending), "early": early, "last": last}
        if below:
            value["below"] = self._encode(list(below), changes.in_place)
        if not must_run_again and (inputs := self._history.inputs_left_below(place)):
            value["inputs"] = self._encode(inputs)
        return self._order.add(LineKind.OUTCOME if must_run_again else LineKind.END, place.address, value)

    def _effects_at_the_end(self, work: Work) -> Effects:
        effects = effects_of(work, has_ended=True)  # ADK looks at the state once more for this.
        self._history.in_place.release(work.place)
        return effects

    async def give_again(self, work: Work, position: int) -> AsyncGenerator[Any, None]:
        place, recorded = work.place, self._order.lines[position][3]
        try:
            for after, data in recorded["early"]:
                await self._order.until(min(after, position))
                item, effects = self._decode(data, state_of(work), after - 0.5)
                self._history.see_again(item, place)
                restore(work, effects, after - 0.5)
                yield item
            await (self._order.forever() if recorded["outcome"] == Ending.STOPPED else self._order.until(position))
        except (asyncio.CancelledError, GeneratorExit):
            if recorded["outcome"] == Ending.STOPPED:
                self._finish_again(work, position)
            elif not self._is_stopped():
                place.journal.does_not_fit(place, "it is cancelled, where it had finished")
            raise
        for event in self._decode(recorded.get("below", []), state_of(work), position):
            self._history.repeats.see(event, place)
            if event.actions.compaction:  # ADK shows it to nobody.
                bisect.insort(work.invocation.session.events, event, key=lambda each: each.timestamp)
            else:
                await private.emit(work.invocation, event)
        held, error = self._finish_again(work, position)
        for item in held:
            yield item
        if error is not None:
            self.errors.append((position, error))
            raise error

    def _finish_again(self, work: Work, position: int) -> tuple[list[Any], BaseException | None]:
        kind, _, _, recorded = self._order.lines[position]
        held, effects, error = self._decode(recorded["last"], state_of(work), position)
        for item in held if work.yields_events else ():
            self._history.repeats.see(item, work.place)
        if kind == LineKind.END:
            self._history.adopt(work.place)
            for time_before, event in self._decode(recorded.get("inputs", [])):
                self._history.put_input_back(work.place, time_before, event)
        restore(work, effects, position)
        self._order.mark_passed(position)
        return held, error


def _has_started_others(place: Place) -> bool:
    return any(kind in STARTS_OTHERS for kind, _ in place.counts)
