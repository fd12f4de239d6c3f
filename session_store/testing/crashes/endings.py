"""Compares how two conversations have ended.

Random ids differ between them, so each is replaced by a placeholder. But an id must turn up in the same places in
both: a receipt that is mailed must be the one that is stored.
"""

import collections
import difflib
import json
import uuid
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from session_store.testing.crashes.trail import RANDOM_ID, is_checkpoint, masked
from session_store.testing.crashes.trials import Trial
from session_store.testing.support.comparing import differences, short_repr, without_keys
from session_store.testing.support.events import PlainEvent

# ADK notes the time of day in this state key.
_CODE_RESULTS = "_code_execution_results"
_ROUTINE = ("id", "invocation_id", "author", "branch", "node_info")


class Deviation(NamedTuple):
    # "events", "state", "effects", "steps" or "runs".
    subject: str
    words: str


class _Record(NamedTuple):
    subject: str
    # Records of one lane must keep their order.
    lane: Any
    title: str
    data: Any
    text: str
    # The ids that `data` has placeholders for, in order.
    ids: list[str]


class _Ending:
    def __init__(
        self, trial: Trial, ignore: Collection[str], races: set[tuple[str | None, str | None]], cut_off: set[str]
    ) -> None:
        self._app, self._ignore, self._races = trial.app, ignore, races
        stored = trial.stored
        self.records = [self._record("runs", None, f"run {n}", list(run)) for n, run in enumerate(stored.runs, 1)]
        for effect in trial.effects:
            # A key need not be the same as in another conversation. Only which effects share one counts.
            key = effect.key and str(uuid.uuid5(uuid.NAMESPACE_OID, ascii([effect.name, effect.key])))
            title = f"the effect {effect.name!r} of {effect.step.words}"
            self.records.append(self._record("effects", (effect.step, effect.name), title, effect.arguments, key))
        for key, value in stored.state.items():
            data = without_keys(value, ["timestamp"]) if key == _CODE_RESULTS else value
            if key not in ignore:
                self.records.append(self._record("state", RANDOM_ID.sub("", key), f"state[{key!r}]", data))
        self.records += [self._record("steps", step, f"the step {step.words}", None) for step in trial.steps]
        # After a reply ADK gives these nodes' outputs again, without their branch, in the order of their race.
        racing = {branch for pair in races for branch in pair if branch}
        self._racing_nodes = {e["node_info"]["path"] for e in stored.events if masked(e["branch"]) in racing}
        by_time = {event["timestamp"]: event["id"] for event in stored.events}
        self.records += [
            self._event(event, by_time)
            for event in self._telling(_without_copies(stored.events, cut_off if races else set()))
        ]

    def _telling(self, events: list[PlainEvent]) -> list[PlainEvent]:
        """How many checkpoints a workflow stores, and what they say, depends on when its branches finish."""
        return [event for event in events if not (self._races and is_checkpoint(event["actions"]["agent_state"]))]

    def _event(self, event: PlainEvent, by_time: dict[float, str]) -> _Record:
        data, source = _given(event), event["node_info"]["path"] or event["author"]
        del data["timestamp"]
        if compaction := data.get("actions", {}).get("compaction"):
            # It may end at a node's input, which is never stored. What counts is the last stored event before that.
            for end in ("start_timestamp", "end_timestamp"):
                compaction[end] = by_time.get(max((time for time in by_time if time <= compaction[end]), default=0))
        if _CODE_RESULTS in (delta := data.get("actions", {}).get("state_delta", {})):
            data["actions"]["state_delta"] = delta | {_CODE_RESULTS: without_keys(delta[_CODE_RESULTS], ["timestamp"])}
        if waiting := data.get("long_running_tool_ids"):
            data["long_running_tool_ids"] = sorted(waiting, key=repr(event["content"]).find)
        lane = None
        if self._races:
            branch = masked(event["branch"])
            is_racing = (branch, branch) in self._races or (not branch and source in self._racing_nodes)
            lane = branch, masked(source) if is_racing else None
        return self._record("events", lane, f"an event of {source}", data)

    def _record(self, subject: str, lane: Any, title: str, value: Any, key: str | None = None) -> _Record:
        ids = [key] if key else []

        def mask(part: Any) -> Any:
            if isinstance(part, dict):
                parts: dict[str, Any] = {}
                for name in sorted(part, key=masked):
                    label = mask(name)
                    parts[f"{label} #{len(parts)}" if label in parts else label] = mask(part[name])
                return parts
            if isinstance(part, list):
                return list(map(mask, part))
            if isinstance(part, str):
                ids.extend(RANDOM_ID.findall(part))
                return masked(part.replace(self._app, "<app>"))
            return part

        data = mask(without_keys(value, self._ignore))
        return _Record(subject, lane, masked(title), data, json.dumps(data, default=repr), ids)

    def lanes(self) -> dict[Any, list[_Record]]:
        lanes = collections.defaultdict(list)
        for record in self.records:
            lanes[record.subject, record.lane].append(record)
        return lanes

    def places_of_ids(self) -> collections.Counter[tuple[tuple[str, str, str, int], ...]]:
        places = collections.defaultdict(list)
        for record in self.records:
            for position, id in enumerate(record.ids):
                places[id].append((record.subject, record.title, record.text, position))
        return collections.Counter(tuple(sorted(each)) for each in places.values())


def _without_copies(events: list[PlainEvent], cut_off: set[str]) -> list[PlainEvent]:
    """ADK adds a list or a dict to a step's event whoever has changed it, but a step that runs again finds it changed.

    So the events of such steps are compared without the values that other nodes store too.
    """
    sources = [masked(event["node_info"]["path"] or event["author"]) for event in events]
    writers = collections.defaultdict(set)
    for source, event in zip(sources, events, strict=True):
        for key, value in event["actions"]["state_delta"].items():
            if isinstance(value, list | dict):
                writers[key].add(source)
    kept = []
    for source, event in zip(sources, events, strict=True):
        delta = event["actions"]["state_delta"]
        own = {key: value for key, value in delta.items() if source not in cut_off or len(writers[key]) < 2}
        rest = event | {"actions": event["actions"] | {"state_delta": own}}
        if own == delta or _given(rest).keys() - {*_ROUTINE, "timestamp", "custom_metadata"}:
            kept.append(rest)
    return kept


def _given(value: Any) -> Any:
    """An event without the fields that are not set. The user's own values stay as they are."""
    if isinstance(value, dict):
        own = ("output", "state_delta", "args", "response", "custom_metadata")
        parts = {name: part if name in own else _given(part) for name, part in value.items()}
        return {name: part for name, part in parts.items() if part is not None and (part != {} or name == "output")}
    return list(map(_given, value)) if isinstance(value, list) else value


def differences_from(whole: Trial, trial: Trial, ignore: Collection[str]) -> list[Deviation]:
    races = {(masked(a), masked(b)) for each in (whole, trial) for a, b in each.racing_branches()}
    expected, actual = (_Ending(each, ignore, set(races), trial.cut_off_sources) for each in (whole, trial))
    ours, theirs = expected.lanes(), actual.lanes()
    problems = [problem for lane in ours | theirs for problem in _in_a_lane(ours[lane], theirs[lane])]
    if not problems:
        for places in actual.places_of_ids() - expected.places_of_ids():
            where = " and ".join(list(dict.fromkeys(title for _, title, *_ in places))[:3])
            problems.append(Deviation(places[0][0], f"a random id or a key in {where} is not shared as in a whole run"))
    return problems


def _in_a_lane(expected: list[_Record], actual: list[_Record]) -> Iterator[Deviation]:
    ours, theirs = ([record.title + record.text for record in records] for records in (expected, actual))
    for change, a, a_end, b, b_end in difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        missing, extra = expected[a:a_end], actual[b:b_end]
        if change == "equal":
            continue
        if [record.title for record in missing] == [record.title for record in extra]:
            for before, after in zip(missing, extra, strict=True):
                path = f"in {before.title}, " if before.subject in ("events", "effects") else before.title
                for words in differences(before.data, after.data, path):
                    yield Deviation(before.subject, words.replace(", .", ", ", 1))
        else:
            yield from (Deviation(record.subject, f"{_described(record)} is missing") for record in missing)
            yield from (Deviation(record.subject, f"{_described(record)} should not be there") for record in extra)


def _described(record: _Record) -> str:
    data = record.data
    if record.subject == "events":
        data = {name: value for name, value in data.items() if name not in _ROUTINE}
    return f"{record.title} ({short_repr(data)})" if data else record.title
