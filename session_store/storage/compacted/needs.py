"""Works out which events ADK reads in a turn. No I/O.

The answer is all events from some point on, and some earlier ones: the summaries, and whole invocations. It gives the
same answer for the events that it has picked as for all of them, so it need not see the others again.
"""

import bisect
import collections
import itertools
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from google.adk.events.event import Event

_ASKS_A_HUMAN = ("adk_request_input", "adk_request_confirmation", "adk_request_credential")
_RUN_ID = re.compile(r"@[^./]*")
Numbered = tuple[int, Event]


class Needed(NamedTuple):
    # The `seq` from which all events are needed.
    first_seq: int
    earlier: list[int]


ALL = Needed(1, [])


def needed(events: Sequence[Numbered], overlap_size: int, complete_from: int = 1) -> Needed | None:
    """Before `complete_from`, `events` has only what an earlier call picked. None if that is too little."""
    starts: dict[str, int] = {}
    for seq, event in events:
        starts.setdefault(event.invocation_id, seq)
    shown = _not_rewound(events, starts)
    first_seq = _start_of_the_next_window(shown, starts, overlap_size)
    for seq, event in reversed(events):
        if seq >= first_seq and (target := event.actions.rewind_before_invocation_id):
            first_seq = min(first_seq, starts.get(target, 1))
    if first_seq < complete_from:
        return None
    if first_seq == 1:
        return ALL
    summaries = _summaries(shown)
    kept = _invocations_to_keep(shown, summaries, first_seq)
    earlier = {seq for seq, event in shown if event.invocation_id in kept and not event.actions.compaction}
    return Needed(first_seq, sorted(seq for seq in earlier | {each.seq for each in summaries} if seq < first_seq))


def _not_rewound(events: Sequence[Numbered], starts: dict[str, int]) -> list[Numbered]:
    shown, hidden_from = [], math.inf
    for seq, event in reversed(events):
        if seq < hidden_from:
            if target := event.actions.rewind_before_invocation_id:
                hidden_from = min(seq, starts.get(target, seq))
            else:
                shown.append((seq, event))
    return shown[::-1]


class _Summary(NamedTuple):
    start: float
    end: float
    seq: int
    # Whether every agent's prompt has it in place of the events of its time.
    is_for_all: bool


def _summaries(shown: Sequence[Numbered]) -> list[_Summary]:
    """Those that no other for the same readers takes in, by their start."""
    by_readers: dict[Hashable, list[_Summary]] = collections.defaultdict(list)
    for seq, event in shown:
        if summary := event.actions.compaction:
            readers = event.branch, event.isolation_scope, event.node_info.path
            start, end = summary.start_timestamp, summary.end_timestamp
            if summary.compacted_content is None or start is None or end is None or not start <= end:
                by_readers[seq].append(_Summary(math.inf, math.inf, seq, False))  # It covers nothing.
            else:
                by_readers[readers].append(_Summary(start, end, seq, not any(readers)))
    kept: list[_Summary] = []
    for group in by_readers.values():
        reached = -math.inf
        for each in sorted(group, key=lambda each: (each.start, -each.end, -each.seq)):
            if each.end > reached:
                kept.append(each)
                reached = each.end
    return sorted(kept)


def _start_of_the_next_window(shown: Sequence[Numbered], starts: dict[str, int], overlap_size: int) -> int:
    """ADK's next summary takes the invocations that are newer than its last one, and `overlap_size` before them."""
    unscoped = [(seq, event) for seq, event in shown if event.isolation_scope is None]
    summaries = [each for each in _summaries(unscoped) if each.is_for_all]
    if not summaries:
        return 1
    *_, last = (event.actions.compaction for _, event in unscoped if event.actions.compaction)
    summarised_until = min(max(summaries, key=lambda each: each.seq).end, last.end_timestamp or 0.0)
    is_new: dict[str, bool] = {}
    for _, event in unscoped:
        if not event.actions.compaction:
            is_new[event.invocation_id] = is_new.get(event.invocation_id, False) or event.timestamp > summarised_until
    invocations = list(is_new)
    first = [*is_new.values(), True].index(True) - max(overlap_size, 1)
    return starts[invocations[first]] if first >= 0 else 1


def _invocations_to_keep(shown: Sequence[Numbered], summaries: list[_Summary], first_seq: int) -> set[str]:
    by_invocation: dict[str, list[Event]] = collections.defaultdict(list)
    last_of_its_kind: dict[Hashable, str] = {}
    kept: set[str] = set()
    answered = {reply.id for _, event in shown for reply in event.get_function_responses()}
    for_all = [each for each in summaries if each.is_for_all]
    begins = [each.start for each in for_all]
    for seq, event in shown:
        if not event.actions.compaction:
            by_invocation[event.invocation_id].append(event)
            last_of_its_kind[_kind_of(event)] = event.invocation_id
            place = bisect.bisect_right(begins, event.timestamp) - 1
            if seq >= first_seq or place < 0 or not event.timestamp <= for_all[place].end:
                kept.add(event.invocation_id)
    kept.update(last_of_its_kind.values())
    kept.update(id for id, events in by_invocation.items() if id not in kept and _may_go_on(events, answered))
    # A prompt shows a response together with its call, which an earlier invocation may have made.
    links = list(_calls_answered_elsewhere(shown))
    for answering, calling in reversed(links):
        if answering in kept:
            kept.add(calling)
    return kept


def _kind_of(event: Event) -> Hashable:
    """ADK looks back for the last event of some kind: to choose the agent, its branch, and its model's cache."""
    actions = event.actions
    return (
        event.author,
        _RUN_ID.sub("@", f"{event.branch} {event.node_info.path}"),
        actions.transfer_to_agent,
        actions.agent_state is not None or bool(actions.end_of_agent),
        *map(bool, (event.content, event.error_code, event.cache_metadata, event.usage_metadata, event.interaction_id)),
    )


def _may_go_on(events: list[Event], answered: set[str | None]) -> bool:
    """Whether a reply, a message or a resume could continue the invocation, or a later task could read it."""
    calls = {call.id: call.name for event in events for call in event.get_function_calls()}
    long_running = {id for event in events for id in event.long_running_tool_ids or ()}
    # A long-running tool may answer again at any time.
    if calls.keys() - answered or any(calls.get(id) not in _ASKS_A_HUMAN for id in long_running):
        return True
    finished_tasks = {
        event.isolation_scope
        for event in events
        for result in event.get_function_responses()
        if result.name == "finish_task" and "error" not in (result.response or ())
    }
    # A task that a call has started has that call's id for its scope, which no later task has.
    if {event.isolation_scope for event in events} - {None, *(finished_tasks & calls.keys())}:
        return True
    return not _has_ended(events)


def _has_ended(events: list[Event]) -> bool:
    said = [event for event in events if event.content or event.output is not None or event.error_code]
    if not said:
        return True
    roots = {path.partition("/")[0] for event in events if "/" in (path := event.node_info.path)}
    ends = itertools.chain.from_iterable(
        [event.node_info.path] if event.actions.end_of_agent else event.node_info.output_for or () for event in events
    )
    if roots and roots <= set(ends):
        return True
    begun = {event.author for event in events if event.actions.agent_state is not None}
    if begun - {event.author for event in events if event.actions.end_of_agent}:
        return False
    last = said[-1]
    is_a_workflows = any(event.output is not None for event in said)
    return last.author != "user" and not (last.error_code or is_a_workflows) and last.is_final_response()


def _calls_answered_elsewhere(shown: Sequence[Numbered]) -> Iterator[tuple[str, str]]:
    """Pairs of the invocation that has a response, and the one that has its call."""
    called_in: dict[str | None, str] = {}
    for _, event in shown:
        called_in.update((call.id, event.invocation_id) for call in event.get_function_calls())
        for response in event.get_function_responses():
            if called_in.get(response.id, event.invocation_id) != event.invocation_id:
                yield event.invocation_id, called_in[response.id]
