"""What a conversation must not do twice. These rules need no whole run to compare with."""

import collections
from collections.abc import Collection, Iterator

from session_store.testing.crashes.endings import Deviation
from session_store.testing.crashes.trail import Effect, KeyAsked, Moment, StepId, StepSeen
from session_store.testing.crashes.trials import ENDINGS, Trial, before_the_last_write
from session_store.testing.processes.notes import Notes
from session_store.testing.support.comparing import differences, short_repr, without_keys

_USE_THE_KEY = "Give it idempotency_key(context)"


def wrong_repeats(trial: Trial, ignore: Collection[str]) -> list[Deviation]:
    found = [*_of_effects(trial), *_under_one_key(trial, ignore), *_of_keys(trial), *_of_finished_work(trial)]
    return list(dict.fromkeys(found))


def _of_effects(trial: Trial) -> Iterator[Deviation]:
    first: dict[tuple[StepId, str, int], Effect] = {}
    for notes in trial.processes:
        counts: collections.Counter[tuple[StepId, str]] = collections.Counter()
        for effect in notes.all(Effect):
            counts[effect.step, effect.name] += 1
            earlier = first.setdefault((effect.step, effect.name, counts[effect.step, effect.name]), effect)
            # A step that was cut off may do its effects in another order.
            keys = {each.key for each in notes.all(Effect) if (each.step, each.name) == (effect.step, effect.name)}
            twice = f"the effect {effect.name!r} of {effect.step.words} happened twice"
            if earlier is effect or effect.step not in trial.steps:
                continue
            if effect.key is None:
                yield Deviation("effects", f"{twice}, and has no idempotency key. {_USE_THE_KEY}")
            elif earlier.key not in keys:
                both = f"{short_repr(earlier.key)} and {short_repr(effect.key)}"
                yield Deviation("effects", f"{twice}, under the keys {both}. {_USE_THE_KEY}")


def _under_one_key(trial: Trial, ignore: Collection[str]) -> Iterator[Deviation]:
    first: dict[tuple[str, str], Effect] = {}
    for effect in trial.all(Effect):
        earlier = effect if effect.key is None else first.setdefault((effect.name, effect.key), effect)
        before, now = (without_keys(each.arguments, ignore) for each in (earlier, effect))
        if difference := next(differences(before, now, "arguments"), None):
            steps = " and of ".join(dict.fromkeys([earlier.step.words, effect.step.words]))
            yield Deviation("effects", f"the effect {effect.name!r} of {steps} used one key twice, but {difference}")


def _of_keys(trial: Trial) -> Iterator[Deviation]:
    first: dict[StepId, set[str]] = {}
    for notes in trial.processes:
        asked = collections.defaultdict(set)
        for each in notes.all(KeyAsked):
            asked[each.step].add(each.source)
        for step, sources in asked.items():
            if first.setdefault(step, sources).isdisjoint(sources):
                yield Deviation("effects", f"idempotency_key gave {step.words} another key in its next attempt")


def _of_finished_work(trial: Trial) -> Iterator[Deviation]:
    steps: set[StepId] = set()
    effects: list[Effect] = []
    for notes in trial.processes:
        for seen in notes.all(StepSeen):
            if seen.moment is Moment.BEGAN and seen.step in steps:
                yield Deviation("steps", f"{seen.step.words} ran again, although it had finished")
        for effect in filter(effects.__contains__, notes.all(Effect)):
            where = f"{effect.step.words} is in no step"
            yield Deviation("steps", f"the effect {effect.name!r} of {where}, so each recovery repeats it")
        steps |= _finished_in(notes, trial.outer_steps)
        effects += [each for each in Notes(before_the_last_write(notes)).all(Effect) if each.step not in trial.steps]


def _finished_in(notes: Notes, outer_steps: set[StepId]) -> set[StepId]:
    """A step that has ended is finished once anything is stored after it, or a later step has begun."""
    reached: dict[StepId, int] = {}
    limit = len(before_the_last_write(notes))
    for position, seen in enumerate(notes):
        if isinstance(seen, StepSeen) and seen.moment is Moment.REACHED:
            reached[seen.step] = position
        elif isinstance(seen, StepSeen) and seen.moment is Moment.BEGAN:
            limit = max(limit, reached[seen.step])
    ended = [seen for seen in Notes(notes[:limit]).all(StepSeen) if seen.moment in ENDINGS]
    # What only starts others, and has not come to its end, may be gone through again.
    return {seen.step for seen in ended if seen.moment is Moment.RETURNED or seen.step not in outer_steps}
