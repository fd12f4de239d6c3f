"""The crash sweep over generated agents.

`python -m tests.generated.sweeping URL 7 20-30` runs it on these seeds, and prints each point that goes wrong.
"""

import collections
import dataclasses
import functools
import logging
import re

import click

from session_store import ColumnSessionService
from session_store.testing import record_effect
from session_store.testing.crashes.conversation import Conversation
from session_store.testing.crashes.sweep import Sweep
from session_store.testing.crashes.trail import TurnFailed
from session_store.testing.crashes.trials import stored_ids
from session_store.testing.processes.notes import Note, write_note
from tests.generated import Observer, answer, build, generate, run_options
from tests.generated.work import REPEATED

KEYS = ["MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY="]


@dataclasses.dataclass(frozen=True)
class Shown(Note):
    event_id: str


class Recording(Observer):
    def effect(self, name, key, **arguments):
        record_effect(name, key=key, **arguments)

    def shown(self, event):
        write_note(Shown(event.id))


def _build_quietly(case):
    logging.disable(logging.CRITICAL)  # ADK would format the traceback of each error that a node raises.
    return build(case, Recording())


def conversation_for(case, url, *, encrypted=False):
    state, messages, run_config, runner_options = run_options(case)
    open_service = functools.partial(ColumnSessionService, url, encryption_keys=KEYS if encrypted else [])
    building = functools.partial(_build_quietly, case)
    return Conversation(open_service, building, messages, answer, state, run_config, runner_options)


def shown_again(trial):
    stored = set()
    for notes in trial.processes:
        yield from ("the plugin was shown a stored event again" for each in notes.all(Shown) if each.event_id in stored)
        stored |= stored_ids(notes)


def shared_keys(trial):
    """The kit takes effects of different names, or with equal arguments, for the user's intent."""
    effects = collections.defaultdict(list)
    for effect in trial.effects:
        effects[effect.key].append(effect)
    for first, *others in effects.values():
        if not all(other.name == first.name and _is_another_try(first, other) for other in others):
            yield f"{first.name} of {first.step.words} shares its key with {others[-1].name} of {others[-1].step.words}"


def _is_another_try(first, other):
    """The callbacks of a tool that needs a confirmation run before the question, and again after the reply.

    Inside a tool, ADK runs a finished node again when it retries the node that started it.
    """
    tool = first.step.words.split()[-1]
    is_same_call = other.step.words.endswith(tool) and first.step.run != other.step.run
    retried, count = re.subn(r" \(try \d+\)(?= > )", "", other.step.words)
    is_below_a_retry = count > 0 and (retried, other.step.run) == (first.step.words, first.step.run)
    return other.name.endswith(REPEATED) or is_below_a_retry or (is_same_call and tool.startswith("confirmed_tool"))


@dataclasses.dataclass
class Tally:
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    # A line for each point that has not ended as a whole run does.
    faults: list = dataclasses.field(default_factory=list)

    def sweep(self, case, url, *, most_points=None, recovery_crashes=None, encrypted=False):
        """By default the recoveries of every second case are killed too, once or twice."""
        seed = case["seed"]
        crashes = [0, 1, 0, 2][seed % 4] if recovery_crashes is None else recovery_crashes
        with Sweep(conversation_for(case, url, encrypted=encrypted)) as sweep:
            whole = sweep.run_whole()
            self.counts["cases"] += 1
            self.counts["cases in which a turn fails"] += bool(whole.trial.all(TurnFailed))
            self.counts["summaries"] += sum(bool(each["actions"]["compaction"]) for each in whole.trial.stored.events)
            self.count(seed, whole)
            for verdict in () if whole.problems else sweep.crash_at_each(most_points, crashes, seed):
                self.count(seed, verdict)
            self.counts["whole runs"] += len(sweep.whole_runs)
        return whole.trial

    def count(self, seed, verdict):
        crashes = len(verdict.trial.crashes)
        self.counts["points"] += crashes > 0
        self.counts["recoveries killed"] += max(0, crashes - 1)
        problems = [*(problem.words for problem in verdict.problems), *shown_again(verdict.trial)]
        problems += shared_keys(verdict.trial)
        if problems or verdict.stop_reason:
            self.counts["wrong" if problems else "stopped"] += 1
            self.counts["with wrong effects or state"] += any(
                p.subject in ("effects", "state") for p in verdict.problems
            )
            points = " ".join(f"{point.kind.name}:{point.number}" for point in verdict.points)
            self.faults.append(
                f"seed {seed} [{points}] {verdict.where}: {'; '.join(problems[:3]) or verdict.stop_reason}"
            )
            print(self.faults[-1], flush=True)


@click.command()
@click.argument("url")
@click.argument("seeds", nargs=-1)
@click.option("--most-points", type=int, help="For each case.")
@click.option("--encrypted", is_flag=True)
def main(url, seeds, **options):
    tally = Tally()
    for seed in (n for each in seeds for n in range(int(each.split("-")[0]), int(each.split("-")[-1]) + 1)):
        tally.sweep(generate(seed), url, **options)
    print(dict(tally.counts))
    raise SystemExit(bool(tally.faults))


if __name__ == "__main__":
    from tests.generated import sweeping  # Other processes must find `Shown` under this name.

    sweeping.main()
