"""Replays one session. Each turn starts from the recorded history, so one difference does not cause others."""

import copy
import dataclasses
import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import Session

from session_store.intercept.places import Place, PlaceKind
from session_store.replay.record import RecordedTurn, StoredConversation, ends_within_a_pass, shows_a_cut, turns_of
from session_store.replay.report import CUT_OFF, Finding, Overrun, Verdict
from session_store.replay.stage import error_lines
from session_store.replay.turns.comparing import Aspect, Comparison, Difference
from session_store.replay.turns.gaps import Excuses, Gap
from session_store.replay.turns.guessing import next_guesses
from session_store.replay.turns.recorded import Options, RecordedStage
from session_store.replay.turns.watching import Assumptions

_MOST_ATTEMPTS = 24


async def replay_session(runner: Runner, conversation: StoredConversation, options: Options) -> list[Finding]:
    session = conversation.session
    findings = [
        dataclasses.replace(await _TurnReplay(runner, session, turn, options).judge(), turn=turn.number)
        for turn in turns_of(conversation)
    ]
    return findings or [Finding(Verdict.NOT_JUDGED, "the session has no message from a user")]


class _Attempt(NamedTuple):
    stage: RecordedStage
    differences: list[Difference]

    @property
    def reproduces(self) -> bool:
        return not (self.differences or self.stage.stopped or self.stage.error or self.stage.rewritten)


class _TurnReplay:
    def __init__(self, runner: Runner, session: Session, turn: RecordedTurn, options: Options) -> None:
        self._runner, self._session, self._turn, self._options = runner, session, turn, options
        events = [event for event in turn.events if options.run_tools or id(event) not in turn.inside_tools]
        self._comparison = Comparison(turn, events, options.ignore, options.show_credentials)
        self._attempts: list[_Attempt] = []

    async def judge(self) -> Finding:
        if any(reply.name == "adk_request_credential" for reply in self._turn.message.get_function_responses()):
            return Finding(Verdict.NOT_JUDGED, "the message holds a credential, which ADK would send to its provider")
        best = await self._attempt(Assumptions({}))
        # Real tools and models must not do their work a second time.
        may_repeat = not (self._options.run_tools or self._options.run_models)
        while may_repeat and not best.reproduces and (better := await self._improve(best)):
            best = better
        return self._verdict(best)

    async def _attempt(self, assumed: Assumptions) -> _Attempt:
        stage = RecordedStage(self._session, self._turn, self._options, self._comparison, assumed)
        message = self._turn.message
        content, delta = copy.deepcopy((message.content, message.actions.state_delta or None))
        ids: Any = {"user_id": self._session.user_id, "session_id": self._session.id}
        events = self._runner.run_async(**ids, new_message=content, state_delta=delta)
        await stage.play(events, Place(stage, None, PlaceKind.RUN, "", "", self._runner))
        differences = self._comparison.differences(stage.events, cut_short=bool(stage.stopped or stage.error))
        self._attempts.append(_Attempt(stage, differences))
        return self._attempts[-1]

    async def _improve(self, best: _Attempt) -> _Attempt | None:
        """The first other assumption with which the run comes closer to the record."""
        distance = self._distance(best)
        for assumed in self._alternatives(best):
            if len(self._attempts) >= _MOST_ATTEMPTS:
                break
            if all(repr(assumed) != repr(each.stage.assumed) for each in self._attempts):
                attempt = await self._attempt(assumed)
                if attempt.reproduces or self._distance(attempt) < distance:
                    return attempt
        return None

    def _distance(self, attempt: _Attempt) -> tuple[int, ...]:
        stage = attempt.stage
        missing, new = self._comparison.distance(stage.events)
        failed = stage.state.readers.get(stage.raised_at.get(id(stage.error)))  # type: ignore[arg-type]
        # An error for which no guess is to blame comes closer than one for a key that is still unset.
        unset = [gap for gap in failed.gaps if not dict.__contains__(stage.state, gap.key)] if failed else []
        return missing, stage.error is not None, len(unset), new, len(stage.rewritten)

    def _alternatives(self, best: _Attempt) -> Iterator[Assumptions]:
        stage, assumed = best.stage, best.stage.assumed
        if stage.certain or (stage.stopped and stage.stopped.verdict is Verdict.BLOCKED):
            return
        if stage.rewritten:
            yield assumed._replace(withheld=assumed.withheld | stage.rewritten)
        if stage.has_joined_answers:
            yield assumed._replace(joins_answers=False)
        readers = (reader for reader in stage.state.readers.values() if reader.is_code or stage.error)
        keys = {gap.key for reader in readers for gap in reader.gaps}
        if read := {key: constants for key, constants in stage.state.constants.items() if key in keys}:
            first_writes = self._comparison.first_writes(stage.events)
            for guesses in next_guesses(self._turn, assumed.state, read, best.differences, first_writes):
                yield assumed._replace(state=guesses)
        if stage.may_have_streamed:
            yield assumed._replace(has_streamed=True)

    def _worked_out(self, best: _Attempt) -> Collection[str]:
        """The keys that the code writes back as recorded with this guess, and not with another. So it is the value."""

        def differing(attempt: _Attempt) -> set[str]:
            return set(self._comparison.first_writes(attempt.stage.events))

        def written_from_itself(attempt: _Attempt) -> set[str]:
            return attempt.stage.state.written_from_themselves & recorded

        recorded = {key for event in self._turn.events for key in event.actions.state_delta}
        wrong_with_another = {
            key
            for other in self._attempts
            for key in differing(other) & written_from_itself(other)
            if repr(other.stage.assumed.state.get(key)) != repr(best.stage.assumed.state.get(key))
        }
        return (written_from_itself(best) - differing(best)) & wrong_with_another

    def _verdict(self, best: _Attempt) -> Finding:
        stage, differences = best
        if stage.stopped and stage.stopped.verdict is Verdict.BLOCKED:
            return stage.stopped
        if stage.certain:
            return _differs(stage.certain)
        if best.reproduces or not (differences or stage.stopped or stage.error):
            if stage.unproven:
                return Finding(Verdict.NOT_JUDGED, stage.unproven[0])
            return Finding(Verdict.SAME, course=() if stage.has_arranged else _course(stage.events, self._runner.agent))

        excuses = Excuses(stage.state, self._turn, stage.events, self._worked_out(best))
        found = self._weigh(best, excuses)
        within = self._comparison.within_the_record(stage.events)
        if self._comparison.next_recorded(within, stage.beyond[1] if stage.beyond else None):
            return found
        # It has done all that the record shows, and perhaps gone on.
        so_far = self._explain(stage, self._comparison.differences(within, cut_short=True), excuses)
        if so_far and so_far[-1].verdict is Verdict.DIFFERS:
            return found if found.verdict is Verdict.DIFFERS else so_far[-1]
        if self._shows_a_cut(stage):
            return Finding(Verdict.NOT_JUDGED, CUT_OFF)
        if found.verdict is Verdict.NOT_JUDGED:
            return found
        wanted = [_name_of(stage.beyond[0].places[0][0])] if stage.beyond else []
        course = (*_course(stage.events, self._runner.agent), *wanted)
        overrun = Overrun(self._turn.message.invocation_id, self._turn.start, () if stage.has_arranged else course)
        return dataclasses.replace(found, overrun=overrun)

    def _shows_a_cut(self, stage: RecordedStage) -> bool:
        config, last = self._runner.resumability_config, self._turn.events[-1:]
        wanted = stage.beyond and _name_of(stage.beyond[0].places[0][0])
        # The agent that has no answer was started: its callback has written state, or a checkpoint names it.
        has_begun = wanted and any(
            (not event.content and event.author == wanted) or repr(wanted) in repr(event.actions.agent_state)
            for event in last
        )
        if stage.beyond and not stage.has_arranged and ends_within_a_pass(self._turn, stage.beyond[0].places[0][0]):
            return True
        return bool(has_begun) or shows_a_cut(self._turn, waits_for_tools=bool(config and config.is_resumable))

    def _weigh(self, best: _Attempt, excuses: Excuses) -> Finding:
        """The first difference that no gap explains. Or else the first gap."""
        stage, differences = best.stage, list(best.differences)
        if stage.beyond:
            wanted, branch = stage.beyond
            [(now, _)] = places = wanted.places
            if recorded := self._comparison.next_recorded(stage.events, branch):
                places += (recorded,)
            details = f"recorded: {f'node {recorded[0]}' if recorded else 'nothing more'}", f"now: node {now}"
            differences.append(dataclasses.replace(wanted, details=details, places=places))
            if recorded and _is_renamed(self._runner.agent, recorded[0], now):
                return _differs(differences[-1])
        excused = self._explain(stage, differences, excuses)
        if excused and excused[-1].verdict is Verdict.DIFFERS:
            return excused[-1]
        if error := stage.error:
            fails = Finding(Verdict.FAILS, f"it raises {type(error).__name__}", error_lines(error))
            if any(error is each for each in stage.recorded_errors):
                return Finding(Verdict.DIFFERS, f"{type(error).__name__} of a node is no longer handled", fails.details)
            gap = excuses.for_error(error, stage.raised_at.get(id(error)))
            if gap is None and not _has_turned(differences):
                return fails
            excused += [_not_judged(gap, fails)] if gap else []
        return excused[0] if excused else stage.stopped or Finding(Verdict.NOT_JUDGED, stage.unproven[0])

    def _explain(self, stage: RecordedStage, differences: list[Difference], excuses: Excuses) -> list[Finding]:
        """Each difference with its gap, up to the first that has none."""
        findings: list[Finding] = []
        for difference in sorted(differences, key=lambda each: each.aspect is Aspect.STATE):
            if difference.aspect is not Aspect.STATE:
                gap = next((gap for gap, at in excuses.for_steps(difference) if self._shows_after(stage, at)), None)
            elif (gap := excuses.for_state(difference)) is None and _has_turned(differences):
                continue  # Other steps write other keys.
            if gap is None:
                return [*findings, _differs(difference)]
            findings.append(_not_judged(gap, _differs(difference)))
        return findings

    def _shows_after(self, stage: RecordedStage, count: int) -> bool:
        """A gap that is read after the run has left the record is not the cause."""
        return not _has_turned(self._comparison.differences(stage.events[:count], cut_short=True))


def _name_of(path: str) -> str:
    return path.rpartition("/")[2].partition("@")[0]


def _nodes_of(root: Any) -> list[Any]:
    nodes = {id(root): root}
    for node in (found := [root]):
        graph = getattr(node, "graph", None)
        parts = [each for each in (graph.nodes if graph else getattr(node, "sub_agents", ())) if id(each) not in nodes]
        nodes |= {id(each): each for each in parts}
        found += parts
    return found


def _is_renamed(root: Any, recorded: str, now: str) -> bool:
    """Whether today's code lists the one, and no longer the other beside it. No state can bring that one back."""
    names = {node.name for node in _nodes_of(root)}
    are_siblings = recorded.rpartition("/")[0] == now.rpartition("/")[0]
    return are_siblings and _name_of(now) in names and _name_of(recorded) not in names


def _has_turned(differences: list[Difference]) -> bool:
    return any(each.aspect is Aspect.STEPS for each in differences)


def _differs(difference: Difference) -> Finding:
    return Finding(Verdict.DIFFERS, difference.cause, difference.details)


def _not_judged(gap: Gap, seen: Finding) -> Finding:
    return Finding(Verdict.NOT_JUDGED, gap.reason, (f"Seen: {seen.cause}", *seen.details))


def _course(events: list[Event], root: Any) -> tuple[str, ...]:
    """The nodes that ran, and what chose the way between them."""
    course: list[str] = []
    last = None
    for event in _by_branch(events, root):
        place, actions = _name_of(event.node_info.path or event.author), event.actions
        if event.author == "user" or (event.content is None and event.output is None and actions.route is None):
            continue
        course += [place] if place != last else []
        choices = actions.route, actions.escalate, actions.transfer_to_agent, bool(event.long_running_tool_ids) or None
        course += [repr(choices)] if any(each is not None for each in choices) else []
        last = place
    return tuple(course)


def _by_branch(events: list[Event], root: Any) -> Iterator[Event]:
    """Branches that run side by side interleave in any way, so they are put in the order in which they start."""
    rank = {node.name: place for place, node in enumerate(_nodes_of(root))}
    for _, stretch in itertools.groupby(events, lambda event: bool(event.branch)):
        yield from sorted(stretch, key=lambda e: [rank.get(_name_of(each), 0) for each in (e.branch or "").split(".")])
