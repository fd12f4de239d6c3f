"""Replays one session. Each turn starts from the recorded history, so one difference does not cause others."""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

from google.adk.runners import Runner
from google.adk.sessions import Session

from session_store.replay.comparing import Comparison
from session_store.replay.record import Turn, turns_of
from session_store.replay.recorded import Options, RecordedStage
from session_store.replay.report import Finding, Verdict, worst
from session_store.replay.stage import error_lines, root_cause

_SAME = Finding(Verdict.SAME)


async def replay_session(runner: Runner, session: Session, options: Options) -> Finding:
    findings = []
    for turn in turns_of(session):
        findings.append(dataclasses.replace(await _judge(runner, session, turn, options), turn=turn.number))
        if findings[-1].verdict not in (Verdict.SAME, Verdict.NOT_JUDGED):
            break
    found = worst(findings or [Finding(Verdict.NOT_JUDGED, "the session has no message from a user")])
    return _SAME if found.verdict is Verdict.SAME else found


async def _judge(runner: Runner, session: Session, turn: Turn, options: Options) -> Finding:
    if any(reply.name == "adk_request_credential" for reply in turn.message.get_function_responses()):
        return Finding(Verdict.NOT_JUDGED, "the message holds a credential, which ADK would send to its provider")
    stage = RecordedStage(session, turn, options, {}, ())
    found = await _attempt(runner, stage, turn, options)
    if found.verdict in (Verdict.SAME, Verdict.NOT_JUDGED):
        return found
    doubt = _doubt(stage, turn, waits=_waits_for_a_tool(runner, turn))
    guesses = {key: turn.unwritten[key] for key in stage.state.unknown_reads & turn.unwritten.keys()}
    rewritten = _rewritten_after_a_tool(stage)
    # A key may really have been unset, so the callbacks' keys are also tried without the guesses.
    retries: list[dict[str, Any]] = [{}] if rewritten else []
    for state in [*retries, guesses] if guesses else retries:
        again = await _attempt(runner, RecordedStage(session, turn, options, state, rewritten), turn, options)
        if again.verdict is Verdict.SAME:
            return again
        if again != found and not doubt:
            doubt = f"a callback changes the state key {min(rewritten)!r} after a tool, and the record has only the sum"
    return Finding(Verdict.NOT_JUDGED, doubt, (f"Seen: {found.cause}", *found.details)) if doubt else found


async def _attempt(runner: Runner, stage: RecordedStage, turn: Turn, options: Options) -> Finding:
    message, delta = copy.deepcopy((turn.message.content, turn.message.actions.state_delta or None))
    session = stage.session
    await stage.perform(
        runner.run_async(user_id=session.user_id, session_id=session.id, new_message=message, state_delta=delta)
    )
    comparison = Comparison(turn, stage.events, options.ignore, options.show_credentials)
    if found := comparison.first_difference(cut_short=bool(stage.stopped or stage.error)) or stage.stopped:
        return found
    if stage.error:
        error = root_cause(stage.error)
        return Finding(Verdict.FAILS, f"it raises {type(error).__name__}", error_lines(error))
    if stage.unrecorded_nodes:
        return Finding(Verdict.NOT_JUDGED, f"node {stage.unrecorded_nodes[0]} left no event, so it may be new")
    return _SAME


def _waits_for_a_tool(runner: Runner, turn: Turn) -> bool:
    """On 1.x, a resumable app ends its turn at the first result of a long-running tool."""
    started = {each for event in turn.events for each in event.long_running_tool_ids or ()}
    last = [event for event in turn.events if event.content][-1:]
    is_resumable = bool(runner.resumability_config and runner.resumability_config.is_resumable)
    return is_resumable and any(result.id in started for event in last for result in event.get_function_responses())


def _doubt(stage: RecordedStage, turn: Turn, *, waits: bool) -> str | None:
    """Why a difference may come from what the record lacks, and not from the code."""
    last = next((event for event in reversed(turn.events) if event.content or event.error_code), None)
    has_output = any(event.output is not None or event.actions.route is not None for event in turn.events)
    if (last is None and not has_output) or (last and last.error_code and not last.finish_reason):
        return "the recorded turn failed or was cut off"
    if last and not last.is_final_response() and stage.stopped and not (has_output or waits or last.actions.escalate):
        return "the recorded turn failed or was cut off"
    if agents := stage.agents_with_changed_answers():
        return f"a callback changes the answers of {agents[0]}, and the record has them only as they were changed"
    emitted = {each.id: each.response for event in stage.events for each in event.get_function_responses()}
    for context, event in stage.given_results:
        for result in event.get_function_responses():
            is_this_call = result.id == context.function_call_id
            if is_this_call and emitted.get(result.id, None if stage.error else result.response) != result.response:
                return f"a callback works on the results of {result.name}, and the record has them only as it left them"
    if keys := stage.state.unknown_reads:
        return f"the code reads the state key {min(keys)!r}, whose value at that time is not in the record"
    return None


def _rewritten_after_a_tool(stage: RecordedStage) -> Collection[str]:
    """A result's event holds the writes of the tool and of its callbacks, which cannot be told apart."""
    return {
        key
        for context, event in stage.given_results
        for key, value in event.actions.state_delta.items()
        if context.actions.state_delta.get(key, value) != value
    }
