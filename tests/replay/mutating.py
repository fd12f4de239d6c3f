"""Edits generated agents, and replays what the unedited ones have recorded.

`python -m tests.replay.mutating 0 200` runs these seeds, and prints each verdict that is wrong.
"""

import asyncio
import collections
import contextlib
import copy
import dataclasses
import logging
import random
import sys
import tempfile
import warnings
from unittest import mock

from google.adk import Runner
from google.genai import types

from session_store import ColumnSessionService
from session_store.operations import list_interrupts
from session_store.replay import Verdict, replay
from tests.generated import Observer, answer, build, building, generate, models, parts_of, run_options
from tests.generated.agents import AgentBuilder
from tests.generated.work import NO_STATE

# Kinds whose own code starts others, and so runs in a replay.
ARRANGING = ("in_turn", "gather", "handled_", "first_wins", "retried", "delegating", "plugin")
ALARMS = {Verdict.DIFFERS, Verdict.FAILS, Verdict.BLOCKED}
TOOLS = ("tool", "failing_tool", "confirmed_tool", "asking_a_model", "tool_with_nodes")


class Tripwire(Observer):
    def __init__(self):
        self.touched = []

    def effect(self, name, key, **arguments):
        if not (name.startswith(ARRANGING) or "_before_" in name or "_after_" in name) or name.endswith("_hangs"):
            self.touched.append(name)


def unused():
    """A tool that no model calls."""


def reads_state(callback_context):
    callback_context.state.get("user:n"), callback_context.state.get("cart")


def sets_a_flag(callback_context):
    callback_context.state["flag"] = True


class EditingBuilder(AgentBuilder):
    """Carries out a part's "edit" on what it has built."""

    def build(self, part, **options):
        built = super().build(part, **options)
        match part.get("edit"):
            case ["remove the tool", name]:
                built.tools = [tool for tool in built.tools if tool.name != name]
            case ["set", field, value]:
                setattr(built, field, value)
            case ["add a tool"]:
                built.tools = [*built.tools, unused]
            case ["add a callback", callback]:
                built.before_agent_callback = [callback, *built.canonical_before_agent_callbacks]
        return built


def visible_parts(value):
    """Those whose events are stored: not the ones inside an `AgentTool`, or that a tool starts."""
    if isinstance(value, dict) and "kind" in value:
        yield value
        if value["kind"] in ("agent_tool", "tool_with_nodes"):
            return
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from visible_parts(inner)


def harmful_edits(part, events):
    """Each edit of the part that these events can show, as a name and the part's changed fields."""

    def spoke(each):
        return [event for event in events if event.author == each["name"] and (event.content or event.output)]

    kind, name = part["kind"], part["name"]
    if kind == "llm" and spoke(part):
        results = {each.name for event in spoke(part) for each in event.get_function_responses()}
        for tool in (tool for step in part["plan"] for tool in step):
            if tool["kind"] in TOOLS and tool["name"] in results and not part.get("toolset"):
                yield "a removed tool", {"edit": ["remove the tool", tool["name"]]}
        if any(f"said_{name}" in event.actions.state_delta for event in events):
            yield "a renamed output_key", {"edit": ["set", "output_key", "reply"]}
        yield "a renamed agent", {"name": f"{name}_new"}
        yield "a callback that sets a key", {"edit": ["add a callback", sets_a_flag]}
    if kind in ("function", "generator", "custom", "ask", "ask_again", "flaky") and spoke(part):
        yield "a renamed node", {"name": f"{name}_new"}
    if kind == "loop_agent" and all(map(spoke, part["agents"])):
        first, second = (spoke(each) for each in part["agents"])
        if any(a.invocation_id == b.invocation_id and a.timestamp > b.timestamp for a in first for b in second):
            yield "a loop cut short", {"edit": ["set", "max_iterations", 1]}
    if kind in ("sequential", "parallel", "loop_agent", "delegating") and all(map(spoke, part["agents"])):
        yield "a removed agent", {"agents": part["agents"][:1]}
        if kind != "parallel":
            yield "another order", {"agents": part["agents"][::-1]}
    if kind == "workflow" and len(part["stages"]) > 1 and spoke(part["stages"][-1]):
        yield "a removed node", {"stages": part["stages"][:-1]}
    if kind == "in_turn" and len(part["children"]) > 1 and spoke(part["children"][0]):
        yield "a node that is no longer started", {"children": part["children"][1:]}


def harmless_edits(part):
    if part["kind"] == "llm":
        yield "a reworded prompt", {"edit": ["set", "instruction", "Be brief about {n} and {cart}."]}
        yield "another model", {"edit": ["set", "model", "gemini-2.5-pro"]}
        yield "an added tool", {"edit": ["add a tool"]}
        yield "a callback that only reads", {"edit": ["add a callback", reads_state]}
    if part["kind"] in ("tool", "function", "generator"):
        yield "another body", {"work": NO_STATE}
    if part["kind"] == "parallel":
        yield "parallel agents in another order", {"agents": part["agents"][::-1]}


def edited(case, name, changes):
    case = copy.deepcopy(case)
    next(part for part in parts_of(case) if part["name"] == name).update(changes)
    return case


async def converse(service, case, session_id):
    state, messages, run_config, _ = run_options(case)
    app = build(case, name=f"app{case['seed']}")
    key = {"user_id": "u", "session_id": session_id}
    runner = Runner(app=app, session_service=service)
    await service.create_session(app_name=app.name, **key, state=copy.deepcopy(state))
    for text in messages:
        message = types.UserContent(text)
        for _ in range(10):
            with contextlib.suppress(Exception):  # Some cases are meant to fail.
                async for _ in runner.run_async(**key, new_message=message, run_config=run_config):
                    pass
            waiting = (await list_interrupts(service, app_name=app.name, session_id=session_id)).items
            if not waiting:
                break
            message = waiting[0].reply(answer(waiting[0]))
    return (await service.get_session(app_name=app.name, **key)).events


@dataclasses.dataclass
class MutationTally:
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    reasons: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    faults: list = dataclasses.field(default_factory=list)

    async def mutate(self, seed, url, most_edits):
        case, draw = generate(seed), random.Random(seed)
        async with ColumnSessionService(url) as service:
            events = await converse(service, case, "s")
            # Another session of the user has changed the shared keys since.
            await service.create_session(app_name=f"app{seed}", user_id="u", state={"user:n": 77, "app:n": 777})
        parts = list(visible_parts(case))
        harmful = [(part["name"], *edit) for part in parts for edit in harmful_edits(part, events)]
        harmless = [(part["name"], *edit) for part in parts for edit in harmless_edits(part)]
        report = await self.replayed(case, url, "unchanged", is_harmful=False)
        self.counts["turns"] += sum(report.turn_counts.values())
        self.counts["turns not judged"] += report.turn_counts.get(Verdict.NOT_JUDGED, 0)
        for group in (each for each in report.groups if each.example.verdict is Verdict.NOT_JUDGED):
            self.reasons[" ".join(word for word in group.example.cause.split() if word.isalpha())[:45]] += group.turns
        for edits in (harmful, harmless):
            draw.shuffle(edits)
            for name, what, changes in sorted(edits, key=lambda edit: self.counts[edit[1]])[:most_edits]:  # Rare first.
                await self.replayed(edited(case, name, changes), url, f"{what} at {name}", is_harmful=edits is harmful)
                self.counts[what] += 1

    async def replayed(self, case, url, what, *, is_harmful):
        tripwire = Tripwire()
        with (
            mock.patch.object(building, "AgentBuilder", EditingBuilder),
            mock.patch.object(models, "fingerprint", lambda request: tripwire.touched.append("a model")),
        ):
            report = await replay(build(case, tripwire), url, app_name=f"app{case['seed']}", session_id="s")
        has_alarm = not ALARMS.isdisjoint(report.counts)
        self.counts["harmful" if is_harmful else "harmless"] += 1
        if tripwire.touched or has_alarm != is_harmful:
            how = f"touches {tripwire.touched}" if tripwire.touched else "gives no alarm" if is_harmful else "fails"
            self.faults.append("\n    ".join([f"seed {case['seed']}, {what}: {how}", *report.lines()]))
        return report


async def main(first, last, most_edits=3):
    tally = MutationTally()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, last):
            known = len(tally.faults)
            await tally.mutate(seed, f"sqlite:///{folder}/sessions.db", most_edits)
            for fault in tally.faults[known:]:
                print(fault, flush=True)
    print(dict(tally.counts), dict(tally.reasons), f"{len(tally.faults)} wrong", sep="\n")
    raise SystemExit(bool(tally.faults))


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    asyncio.run(main(*map(int, sys.argv[1:])))
