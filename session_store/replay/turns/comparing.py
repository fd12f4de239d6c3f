"""Finds the differences between a recorded turn and its replay."""

import collections
import dataclasses
import datetime
import enum
import functools
import itertools
import json
import re
import time
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from google.adk.events import Event

from session_store.intercept.stand_ins import STEERING_TOOLS
from session_store.operations.masking import masked
from session_store.replay.record import RecordedTurn
from session_store.testing.support.comparing import as_plain, short_repr
from session_store.testing.support.turns import comparable, without_ids

_DAY = 86_400
_DATE = re.compile(r"(\d{4}-\d\d-\d\d)(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)?")
_SHOWN_LINES = 12
# Where ADK keeps notes on code executions, by invocation and time.
_NOT_COMPARED = ("temp:", "_code_execut")


class _Unset:
    def __repr__(self) -> str:
        return "not set"


UNSET: Any = _Unset()


class Aspect(enum.Enum):
    # Which agents, nodes and tools ran.
    STEPS = enum.auto()
    # What one of them gave: arguments, results, outputs and text.
    VALUE = enum.auto()
    STATE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Difference:
    aspect: Aspect
    cause: str
    details: tuple[str, ...] = ()
    # The state key; or the nodes at which it shows, each as its path or its name, and its author.
    key: str = ""
    places: tuple[tuple[str, str], ...] = ()
    recorded: Any = UNSET
    now: Any = UNSET
    # Of steps: whether today's code only leaves some out.
    only_lacks: bool = False


class _Said(NamedTuple):
    """The fields of an event that are compared."""

    author: str
    branch: str
    place: str
    text: str
    calls: list[tuple[str, Any]]
    results: list[tuple[str, Any]]
    outputs: list[Any]
    writes: dict[str, Any]


class _Step(NamedTuple):
    """A node with its outputs and texts, or a tool call with its arguments."""

    label: str
    where: tuple[str, str]
    values: dict[str, Any]

    @property
    def subject(self) -> str:
        return f"the {self.label}" if self.label.startswith("tool") else self.label


def is_compared(event: Event) -> bool:
    actions = event.actions
    if event.author == "user" or event.partial or (event.error_code and not event.content):
        return False
    return bool(event.content or actions.state_delta) or not (actions.agent_state is not None or actions.end_of_agent)


def _said(event: Event, *, with_path: bool) -> _Said | None:
    if not is_compared(event):
        return None
    actions, parts = event.actions, (event.content and event.content.parts) or ()
    outputs = [] if event.output is None else [as_plain(event.output)]
    return _Said(
        event.author,
        without_ids(event.branch or ""),
        without_ids((with_path and event.node_info.path) or event.author),
        "".join(part.text or "" for part in parts),
        [(call.name or "", _arguments(call)) for call in event.get_function_calls()],
        [
            (each.name or "", _result(each))
            for each in event.get_function_responses()
            if each.name not in STEERING_TOOLS
        ],
        outputs + ([] if actions.route is None else [{"route": as_plain(actions.route)}]),
        {key: as_plain(value) for key, value in actions.state_delta.items() if not key.startswith(_NOT_COMPARED)},
    )


def _arguments(call: Any) -> Any:
    """ADK's own requests hold ids and settings that differ by release."""
    args = {} if call.name.startswith("adk_request_c") else as_plain(call.args or {})
    return {key: args.get(key) for key in ("message", "payload")} if call.name == "adk_request_input" else args


def _result(result: Any) -> Any:
    """ADK words its errors differently by release."""
    response = as_plain(result.response or {})
    return "an error" if response.keys() == {"error"} else response


class Comparison:
    """One for each turn. Its methods take the events of a replay."""

    def __init__(self, turn: RecordedTurn, events: list[Event], ignore: Collection[str], show_credentials: bool):
        # The place of each event among those that are compared, by its `id()`.
        self.places = {id(event): place for place, event in enumerate(filter(is_compared, events))}
        self._with_path = any(event.node_info.path for event in events)  # 1.x recorded none.
        self._recorded = [said for event in events if (said := _said(event, with_path=self._with_path))]
        # Some releases store only the text of an answer that fits an `output_schema`, and others its parsed value too.
        self._only_text = {
            event.node_info.path for event in events if event.node_info.message_as_output and event.output is None
        }
        self._turn, self._ignore, self._show_credentials = turn, ignore, show_credentials
        self._run_times = (turn.message.timestamp, time.time())

    def _read(self, event: Event) -> _Said | None:
        said = _said(event, with_path=self._with_path)
        return said._replace(outputs=[]) if said and said.text and event.node_info.path in self._only_text else said

    def differences(self, events: list[Event], *, cut_short: bool) -> list[Difference]:
        """With `cut_short` the replay did not get to its end, so what it lacks is no difference."""
        replayed = [said for event in events if (said := self._read(event))]
        found = list(self._of_steps(self._recorded, replayed, cut_short))
        if found:  # Releases name branches differently.
            was, now = ([said._replace(branch="") for said in side] for side in (self._recorded, replayed))
            found = found if next(self._of_steps(was, now, cut_short), None) else []
        return found + list(self._of_state(replayed, cut_short))

    def first_writes(self, events: list[Event]) -> dict[str, tuple[Any, Any]]:
        """The keys whose first write differs, with the recorded value and today's."""
        was = {key: value for said in reversed(self._recorded) for key, value in said.writes.items()}
        now = {key: value for event in reversed(events) for key, value in event.actions.state_delta.items()}
        both = ((key, was[key], now[key]) for key in was.keys() & now.keys())
        return {key: (one, other) for key, one, other in both if not self.are_alike(one, other)}

    def are_alike(self, one: Any, other: Any) -> bool:
        return bool(one == other or self._normal(as_plain(one)) == self._normal(as_plain(other)))

    def distance(self, events: list[Event]) -> tuple[int, int]:
        """How many things that the record shows are missing, and how many are new."""
        now = collections.Counter(mark for event in events for mark in self._marks(self._read(event)))
        return (self._recorded_marks - now).total(), (now - self._recorded_marks).total()

    def has(self, event: Event) -> bool:
        """Whether the record has an event that says the same, apart from state."""
        return all(mark in self._recorded_marks for mark in self._marks(self._read(event))[:1])

    def within_the_record(self, events: list[Event]) -> list[Event]:
        """Without the events at the end of each branch that come after the record's last."""
        left = collections.Counter(said.branch for said in self._recorded)
        kept = []
        for event in events:
            if (said := self._read(event)) and left[said.branch] > 0:
                left[said.branch] -= 1
                kept.append(event)
        return kept

    def next_recorded(self, events: list[Event], branch: str | None) -> tuple[str, str] | None:
        """The node that the record has next, and its author. Branches beside this one count if they have not begun."""
        replayed = [said for event in events if (said := self._read(event))]
        done, begun = collections.Counter(said.place for said in replayed), {said.branch for said in replayed}
        for said in self._recorded:
            done[said.place] -= 1
            is_due = said.branch not in begun or _in_line(said.branch, without_ids(branch or ""))
            # When a call fails, ADK stores the results of those beside it.
            if done[said.place] < 0 and is_due and not said.results:
                return said.place, said.author
        return None

    @functools.cached_property
    def _recorded_marks(self) -> collections.Counter[str]:
        return collections.Counter(mark for said in self._recorded for mark in self._marks(said))

    def _marks(self, said: _Said | None) -> list[str]:
        if said is None:
            return []
        things = [[said.author, said.text, said.calls, said.results, said.outputs], *said.writes.items()]
        return [json.dumps(self._normal(as_plain(each)), sort_keys=True, default=repr) for each in things]

    def _of_steps(self, recorded: list[_Said], replayed: list[_Said], cut_short: bool) -> Iterator[Difference]:
        for branch in dict.fromkeys(said.branch for said in recorded + replayed):
            sides = [[said for said in side if said.branch == branch] for side in (recorded, replayed)]
            before, now = map(_steps, sides)
            pairs = list(itertools.takewhile(_is_one_step, zip(before, now, strict=False)))
            was, is_now = (next(iter(side[len(pairs) :]), None) for side in (before, now))
            if is_now or (was and not cut_short):
                yield _other_steps(was, is_now, before, now)
            last_node = next((step for step, _ in reversed(pairs) if "texts" in step.values), None)
            for step, again in pairs:
                is_open = step is last_node and bool(cut_short or was or is_now)
                for name, value in again.values.items():
                    expected = step.values[name]
                    if is_open:  # The steps that differ, or are still to come, would add to it.
                        expected, value = expected[: len(value)], value[: len(expected) if is_now else None]
                    is_final = name == "texts" and step is last_node and not is_open and len(value) == len(expected)
                    what = "the final answer" if is_final else f"the {name} of {step.subject}"
                    yield from self._of_values(Aspect.VALUE, what, name, expected, value, places=(step.where,))
            results = ([(said, *each) for said in side for each in said.results] for side in sides)
            for (said, name, one), (_, other_name, other) in zip(*results, strict=False):
                if name == other_name:
                    what, where = f"the result of the tool {name}", (said.place, said.author)
                    yield from self._of_values(Aspect.VALUE, what, "result", one, other, places=(where,))

    def _of_state(self, replayed: list[_Said], cut_short: bool) -> Iterator[Difference]:
        recorded = self._recorded
        if cut_short:  # Only the writes of events that both have.
            left = collections.Counter(said.author for said in replayed)
            recorded = [said for said in recorded if left.subtract([said.author]) or left[said.author] >= 0]
        was, now = _writes(recorded), _writes(replayed)
        before = self._turn.state | self._turn.message.actions.state_delta
        for key in sorted((was.keys() | now.keys()) - set(self._ignore)):
            unchanged = as_plain(before[key]) if key in before else UNSET
            values = ({key: side.get(key, unchanged)} for side in (was, now))
            yield from self._of_values(Aspect.STATE, f"the state key {without_ids(key)!r}", "state", *values, key=key)

    def _of_values(
        self, aspect: Aspect, what: str, name: str, was: Any, now: Any, **where: Any
    ) -> Iterator[Difference]:
        if next(unequal_parts(was, now, name), None) is None:
            return
        first, second = self._normal(was), self._normal(now)
        if next(unequal_parts(first, second, name), None) is None:
            return
        if not self._show_credentials:
            first, second = (masked({name: value})[name] for value in (first, second))
        lines = [
            f"{path}: recorded {short_repr(one)}, now {short_repr(other)}"
            for path, one, other in itertools.islice(unequal_parts(first, second, name), _SHOWN_LINES)
        ]
        details = tuple(lines) or (f"{name} differs in a credential, which is masked",)
        yield Difference(aspect, f"{what} changed", details, recorded=was, now=now, **where)

    def _normal(self, value: Any) -> Any:
        return self._without_times(comparable(value, self._ignore))

    def _without_times(self, value: Any) -> Any:
        """Only a time near one of the two runs was read from the clock. Another, such as a booking's, is compared."""
        if isinstance(value, dict):
            return {key: self._without_times(item) for key, item in value.items() if item is not UNSET}
        if isinstance(value, list):
            return list(map(self._without_times, value))
        if isinstance(value, str):
            return _DATE.sub(lambda found: "<time>" if found[1] in self._run_dates else found[0], value)
        is_time = type(value) in (int, float) and any(
            (run - _DAY) * unit < value < (run + _DAY) * unit for run in self._run_times for unit in (1, 1000)
        )
        return "<time>" if is_time else value

    @functools.cached_property
    def _run_dates(self) -> set[str]:
        """In any time zone."""
        moments = (run + hours * 3600 for run in self._run_times for hours in (-12, 0, 14))
        return {datetime.datetime.fromtimestamp(moment, datetime.UTC).date().isoformat() for moment in moments}


def unequal_parts(was: Any, now: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each place where two plain values differ, with both parts. `1`, `1.0` and `True` are three values."""
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            place = f"{path}.{key}" if key.isidentifier() else f"{path}[{short_repr(key)}]"
            yield from unequal_parts(was.get(key, UNSET), now.get(key, UNSET), place)
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        for index, (one, other) in enumerate(zip(was, now, strict=True)):
            yield from unequal_parts(one, other, f"{path}[{index}]")
    elif type(was) is not type(now) or (repr(was) != repr(now) if isinstance(was, float) else was != now):
        yield path, was, now


def _steps(branch: list[_Said]) -> list[_Step]:
    steps: list[_Step] = []
    node = None
    for said in branch:
        where = said.place, said.author
        if node is None or node.where[0] != said.place:
            steps.append(node := _Step(f"node {said.place}", where, {"outputs": [], "texts": []}))
        node.values["outputs"] += said.outputs
        node.values["texts"] += [said.text] if said.text else []
        steps += [_Step(f"tool {name}", where, {"arguments": args}) for name, args in said.calls]
    return steps


def _is_one_step(pair: tuple[_Step, _Step]) -> bool:
    return pair[0].label == pair[1].label


def _other_steps(was: _Step | None, is_now: _Step | None, before: list[_Step], now: list[_Step]) -> Difference:
    if was and is_now:
        cause = f"{is_now.label} runs in place of {was.label}"
    else:
        cause = f"{was.label} no longer runs" if was else f"{is_now and is_now.label} runs, which did not in the record"
    labels = [[step.label for step in side] for side in (before, now)]
    first = next((n for n, pair in enumerate(itertools.zip_longest(*labels)) if pair[0] != pair[1]), 0)
    start = max(0, first - 2)
    details = tuple(
        f"{name}: {'..., ' * bool(start)}{', '.join(side[start : start + _SHOWN_LINES]) or 'nothing'}"
        for name, side in zip(("recorded", "now"), labels, strict=True)
    )
    remaining = iter(labels[0])
    only_lacks = all(label in remaining for label in labels[1])
    places = tuple(step.where for step in (was, is_now) if step)
    return Difference(Aspect.STEPS, cause, details, places=places, only_lacks=only_lacks)


def _writes(events: list[_Said]) -> dict[str, Any]:
    """The last value of each key. Where parallel branches write one key, any may be last, so it is all of theirs."""
    by_branch: dict[str, dict[str, Any]] = {}
    for said in events:
        for key, value in said.writes.items():
            last = by_branch.setdefault(key, {})
            for other in [other for other in last if _in_line(other, said.branch)]:
                del last[other]
            last[said.branch] = value
    return {
        key: next(iter(last.values())) if len(last) == 1 else sorted(last.values(), key=repr)
        for key, last in by_branch.items()
    }


def _in_line(one: str, other: str) -> bool:
    return not one or not other or f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")
