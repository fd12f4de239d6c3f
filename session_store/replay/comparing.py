"""Finds the first difference between a recorded turn and its replay."""

import datetime
import difflib
import re
import time
from collections.abc import Collection, Iterator
from typing import Any

from google.adk.events import Event

from session_store.intercept.stand_ins import STEERING_TOOLS
from session_store.operations.masking import masked
from session_store.replay.record import RecordedTurn
from session_store.replay.report import Finding, Verdict
from session_store.testing.support.comparing import as_plain, differences
from session_store.testing.support.events import PlainEvent
from session_store.testing.support.turns import (
    TurnStep,
    comparable,
    last_result,
    parts_of,
    steps_by_branch,
    without_ids,
)

_DAY = 86_400
_DATE = re.compile(r"(\d{4}-\d\d-\d\d)(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)?")
_SHOWN_LINES = 12


def _plain(event: Event, *, with_path: bool) -> PlainEvent:
    """The fields that are compared. A whole event takes several times as long to copy."""

    def part(each: Any) -> dict[str, Any]:
        call, result = each.function_call, each.function_response
        # ADK's own requests hold ids and settings that differ by release.
        args = {} if call is None or call.name.startswith("adk_request_c") else as_plain(call.args or {})
        return {
            "text": each.text,
            "function_call": call and {"name": call.name, "args": _without_generated(call.name, args)},
            "function_response": result and {"name": result.name, "response": as_plain(result.response)},
        }

    actions = event.actions
    return {
        "author": event.author,
        "branch": event.branch,
        "node_info": {"path": event.node_info.path if with_path else None},
        "output": as_plain(event.output),
        "content": {"parts": list(map(part, (event.content and event.content.parts) or ()))},
        "actions": {
            "agent_state": actions.agent_state is not None,
            "end_of_agent": actions.end_of_agent,
            "state_delta": {k: as_plain(v) for k, v in actions.state_delta.items() if not k.startswith("temp:")},
        },
    }


def _without_generated(name: str, args: dict[str, Any]) -> dict[str, Any]:
    return {key: args.get(key) for key in ("message", "payload")} if name == "adk_request_input" else args


class Comparison:
    def __init__(
        self, turn: RecordedTurn, replayed: list[Event], ignore: Collection[str], show_credentials: bool
    ) -> None:
        with_path = any(event.node_info.path for event in turn.events)  # 1.x recorded none.
        self._recorded, self._replayed = (
            [
                _plain(event, with_path=with_path)
                for event in events
                if event.author != "user" and not event.partial and not (event.error_code and not event.content)
            ]
            for events in (turn.events, replayed)
        )
        # Some releases store only the text of an answer that fits an `output_schema`, and others its parsed value too.
        only_text = {
            event.node_info.path for event in turn.events if event.node_info.message_as_output and event.output is None
        }
        for event in self._replayed:
            if event["node_info"]["path"] in only_text and any(parts_of(event, "text")):
                event["output"] = None
        self._before = turn.state | turn.message.actions.state_delta
        self._ignore = ignore
        self._show_credentials = show_credentials
        self._run_times = (turn.message.timestamp, time.time())

    def first_difference(self, *, cut_short: bool) -> Finding | None:
        """With `cut_short` the replay did not get to its end, so what it lacks is no difference."""
        found = next(self._differences(self._recorded, self._replayed, cut_short), None)
        if found:  # Releases name branches differently.
            in_one = ([event | {"branch": None} for event in side] for side in (self._recorded, self._replayed))
            if next(self._differences(next(in_one), next(in_one), cut_short), None) is None:
                return None
        return found

    def _differences(
        self, recorded: list[PlainEvent], replayed: list[PlainEvent], cut_short: bool
    ) -> Iterator[Finding]:
        for before, now in steps_by_branch(recorded, replayed):
            yield from self._steps(before[: len(now)] if cut_short else before, now)
        for branch in dict.fromkeys(without_ids(event["branch"] or "") for event in replayed):
            before_events, now_events = (
                [event for event in side if without_ids(event["branch"] or "") == branch]
                for side in (recorded, replayed)
            )
            for (name, was), (_, is_now) in zip(_results(before_events), _results(now_events), strict=False):
                yield from self._values(f"the result of the tool {name}", was, is_now)
            if not cut_short:
                yield from self._values("the final answer", last_result(before_events), last_result(now_events))
        if not cut_short:
            yield from self._state(_writes(recorded), _writes(replayed))

    def _steps(self, before: list[TurnStep], now: list[TurnStep]) -> Iterator[Finding]:
        for place in range(max(len(before), len(now))):
            was, is_now = (side[place] if place < len(side) else None for side in (before, now))
            if was and is_now and was.label == is_now.label:
                if self._replayed and (was.data_name == "arguments" or is_now.data or is_now is not now[-1]):
                    yield from self._values(f"the {was.data_name} of {was.label}", was.data, is_now.data)
                continue
            if was and is_now:
                cause = f"{is_now.label} runs in place of {was.label}"
            else:
                cause = (
                    f"{was.label} no longer runs" if was else f"{now[place].label} runs, which did not in the record"
                )
            diff = difflib.unified_diff([step.label for step in before], [step.label for step in now], lineterm="")
            yield Finding(Verdict.DIFFERS, cause, ("- recorded, + today", *list(diff)[3:][:_SHOWN_LINES]))

    def _state(self, recorded: dict[str, Any], replayed: dict[str, Any]) -> Iterator[Finding]:
        for key in sorted((recorded.keys() | replayed.keys()) - set(self._ignore)):
            before = {key: as_plain(self._before[key])} if key in self._before else {}
            was, is_now = ({key: side[key]} if key in side else before for side in (recorded, replayed))
            yield from self._values(f"the state key {without_ids(key)!r}", was, is_now, "state")

    def _values(self, what: str, was: Any, is_now: Any, name: str = "it") -> Iterator[Finding]:
        if next(differences(was, is_now, name), None) is None:
            return
        was, is_now = (self._without_times(comparable(value, self._ignore)) for value in (was, is_now))
        lines = tuple(differences(was, is_now, name))
        if lines and not self._show_credentials:
            was, is_now = (masked({name: value})[name] for value in (was, is_now))
            lines = tuple(differences(was, is_now, name)) or (f"{name} differs in a credential, which is masked",)
        if lines:
            yield Finding(Verdict.DIFFERS, f"{what} changed", lines[:_SHOWN_LINES])

    def _without_times(self, value: Any) -> Any:
        """Only a time near one of the two runs was read from the clock. Another, such as a booking's, is compared."""
        if isinstance(value, dict):
            return {key: self._without_times(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._without_times, value))
        if isinstance(value, str):
            return _DATE.sub(lambda found: "<time>" if found[1] in self._run_dates else found[0], value)
        is_time = type(value) in (int, float) and any(
            (run - _DAY) * unit < value < (run + _DAY) * unit for run in self._run_times for unit in (1, 1000)
        )
        return "<time>" if is_time else value

    @property
    def _run_dates(self) -> set[str]:
        """In any time zone."""
        moments = (run + hours * 3600 for run in self._run_times for hours in (-12, 0, 14))
        return {datetime.datetime.fromtimestamp(moment, datetime.UTC).date().isoformat() for moment in moments}


def _results(events: list[PlainEvent]) -> Iterator[tuple[str, Any]]:
    """They come from the record, unless ADK or a callback stepped in. ADK words its errors differently by release."""
    for event in events:
        for result in parts_of(event, "function_response"):
            if result["name"] not in STEERING_TOOLS:
                response = result["response"] or {}
                yield result["name"], "an error" if response.keys() == {"error"} else response


def _writes(events: list[PlainEvent]) -> dict[str, Any]:
    """The last value of each key. Where parallel branches write one key, any may be last, so it is all of theirs."""
    by_branch: dict[str, dict[str | None, Any]] = {}
    for event in events:
        for key, value in event["actions"]["state_delta"].items():
            last = by_branch.setdefault(key, {})
            for other in [other for other in last if _in_line(other, event["branch"])]:
                del last[other]
            last[event["branch"]] = value
    return {
        key: next(iter(last.values())) if len(last) == 1 else sorted(last.values(), key=repr)
        for key, last in by_branch.items()
    }


def _in_line(one: str | None, other: str | None) -> bool:
    return not one or not other or f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")
