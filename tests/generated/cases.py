"""Draws a case: JSON data that describes an app and a conversation with it.

A *part* is a dict with a "kind" and a "name". `nodes.py` and `agents.py` build each kind, and `work.py` carries out a
"work". Parts that run side by side write to state keys of their own, but for the two whose names begin with "race".
"""

import dataclasses
import itertools
import random

from session_store import adk

# The first release of ADK that can run a feature. Others need only 2.0.
SINCE = {"workflow_tool": (2, 4)}
AGENT_CALLBACKS = ["before_agent", "after_agent"]
LLM_CALLBACKS = [*AGENT_CALLBACKS, "before_model", "after_model", "before_tool", "after_tool"]
PLUGIN_CALLBACKS = [*LLM_CALLBACKS, "on_user_message", "before_run", "after_run", "on_event"]


@dataclasses.dataclass(frozen=True)
class Where:
    """What a part may do at its place in the tree."""

    # The state keys that it may write, and those that it may read.
    writes: tuple
    reads: tuple
    depth: int = 0
    is_racing: bool = False
    may_ask: bool = True
    may_fail: bool = True
    may_run_nodes: bool = True

    def below(self, **changes):
        return dataclasses.replace(self, depth=self.depth + 1, **changes)


def generate(seed, release=adk.RELEASE, *, without=()):
    """The same seed gives the same case. `without` names kinds and features to leave out, as in `features_of`.

    It may also name "app_state" and "race", which make one conversation depend on another, or on timing.
    """
    lacking = {feature for feature, since in SINCE.items() if release < since}
    return _Drawing(seed, lacking | set(without)).case()


def contested(seed):
    """A small case whose branches all count in one key, or append to one list, again and again."""
    drawing = _Drawing(seed, {"plugin", "has_timeout", "interval", "gather", "first_wins", "agent_tool"})
    case, where = drawing.case(), Where(writes=(), reads=("n", "cart"), may_ask=False)
    keys = drawing.random.choice([["race"], ["race cart"], ["race", "race cart"]])

    def part(beside):
        drawing.budget = 1
        return drawing.node(beside, drawing.pick(function=2, generator=4, llm=1, custom=1, dynamic=1))

    def branch(beside):
        return drawing.some(1, 2, lambda: part(beside))

    join = drawing.part("join", branches=drawing.some(2, 3, lambda: branch(drawing.beside_others(where))))
    for each in parts_of(join["branches"]):
        if "work" in each:
            each["work"]["writes"] = drawing.random.sample(keys, drawing.random.randint(1, len(keys)))
    state = case["state"] | {key: [] for key in drawing.lists}
    return case | {
        "root": drawing.part("workflow", stages=[join]),
        "turns": 1,
        "compaction": "off",
        "few_model_calls": False,
        "state": state,
    }


def parts_of(value):
    """Each part in a case or a part, outer ones first."""
    if isinstance(value, dict) and "kind" in value:
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from parts_of(inner)


def features_of(case):
    parts = list(parts_of(case))
    found = {part["kind"] for part in parts} | {name for part in parts for name in part.get("callbacks", ())}
    found |= {name for each in (case, *parts) for name, value in each.items() if value is True}
    found |= {f"returns_{part['returns']}" for part in parts if "returns" in part}
    found |= {f"plugin_{name}" for name in case["plugin"]} | {f"compaction_{case['compaction']}"}
    return found | {f"turns_{case['turns']}"}


class _Drawing:
    def __init__(self, seed, without):
        self.seed, self.without, self.random = seed, without, random.Random(seed)
        self.numbers, self.lists, self.has_raced = itertools.count(1), ["cart", "race cart"], False
        # How many more parts may have parts of their own.
        self.budget = self.random.choice([1, 2, 2, 3, 4])

    def chance(self, feature, probability):
        return self.random.random() < probability and feature not in self.without

    def pick(self, **weights):
        weights = {kind: weight for kind, weight in weights.items() if kind not in self.without}
        return self.random.choices(list(weights), list(weights.values()))[0]

    def some(self, least, most, draw):
        return [draw() for _ in range(self.random.randint(least, most))]

    def part(self, kind, **fields):
        return {"kind": kind, "name": f"{kind}_{next(self.numbers)}", **fields}

    def may_grow(self, where):
        return int(self.budget > 0 and where.depth < 4)

    def grow(self):
        self.budget -= 1

    def beside_others(self, where, **changes):
        self.has_raced = True
        lane = next(self.numbers)
        own = (f"n{lane}", f"user:n{lane}", f"cart{lane}")
        self.lists.append(own[-1])
        return where.below(writes=own, reads=(*where.reads, *own), is_racing=True, may_fail=False, **changes)

    def work(self, where):
        work = {"reads": self.random.sample(where.reads, 2), "writes": []}
        if where.writes:
            work["writes"] = self.random.sample(where.writes, self.random.choice([0, 1, 1, 2]))
        if where.is_racing:
            work["delay"] = self.random.choice([0, 0, 0.01, 0.03])
            work["writes"] += ["race"] * self.chance("race", 0.15) + ["race cart"] * self.chance("race", 0.1)
        return work

    def case(self):
        keep_secrets = self.chance("keep_secrets", 0.15)
        keys = ("n", "user:n", "cart") + ("app:n",) * ("app_state" not in self.without) + ("temp:n",) * keep_secrets
        where = Where(writes=keys, reads=keys)
        kind = self.pick(workflow=5, llm=4, composite=2)
        root = {"workflow": self.workflow, "llm": self.chat, "composite": self.composite}[kind](where)
        plugin = self.random.sample(PLUGIN_CALLBACKS, self.random.randint(1, 3)) if self.chance("plugin", 0.3) else []
        # What is summarized in the middle of a turn would depend on the race.
        compaction = self.pick(off=8, interval=1, tokens=0 if self.has_raced else 2)
        return {
            "seed": self.seed,
            "root": root,
            "resumable": self.chance("resumable", 0.5),
            "streaming": self.chance("streaming", 0.25),
            "keep_secrets": keep_secrets,
            "plugin": plugin,
            "few_model_calls": not self.has_raced and self.chance("few_model_calls", 0.06),
            "compaction": compaction,
            "turns": self.random.choice([1, 1, 1, 2, 2, 3] if self.budget > 0 else [1, 1, 1, 2]),
            "state": {"n": 5, "user:n": 50, "app:n": 500} | {key: [] for key in self.lists},
        }

    # Workflows

    def workflow(self, where):
        stages = self.some(1, 3 if where.depth == 0 else 2, lambda: self.stage(where.below()))
        return self.part("workflow", stages=stages, has_timeout=self.chance("has_timeout", 0.1))

    def stage(self, where):
        grows = self.may_grow(where)
        kind = self.pick(node=6, route=grows, loop=grows, join=2 * grows, fan_in=grows, workers=grows)
        if kind == "node":
            return self.node(where)
        self.grow()
        if kind == "route":
            return self.part(
                kind, by=self.random.choice(where.reads), options=self.some(2, 2, lambda: self.node(where))
            )
        if kind == "loop":
            return self.part(kind, passes=self.random.randint(2, 3), body=self.node(where))
        if kind == "workers":
            worker = self.copies(where)
            return self.part(kind, count=self.random.randint(2, 3), limit=self.random.choice([None, 2]), worker=worker)
        may_ask = where.may_ask and kind == "join"
        branches = self.some(2, 3, lambda: self.chain(self.beside_others(where, may_ask=may_ask)))
        if kind == "join":
            return self.part(kind, branches=branches)
        # The next node runs once for each branch, so it is the last of a workflow of its own.
        merge = self.part("function", work=self.work(self.beside_others(where)), returns="none", is_async=True)
        return self.part("workflow", stages=[self.part(kind, branches=branches, merge=merge)])

    def chain(self, where):
        return self.some(1, 2, lambda: self.node(where))

    def copies(self, where):
        """For a node that runs several times at once."""
        self.has_raced = True
        where = where.below(writes=(), is_racing=True, may_ask=False, may_fail=False)
        part = self.node(where, self.pick(function=4, generator=1, llm=1, flaky=1))
        for each in parts_of(part) if "race" in self.without else ():
            each.pop("output_key", None)  # All copies would write it, and the last would win.
        return part

    def node(self, where, kind=None):
        grows, asks = self.may_grow(where), int(where.may_ask)
        kind = kind or self.pick(
            function=8,
            generator=4,
            ask=2 * asks,
            ask_again=asks,
            flaky=1.5,
            llm=3,
            custom=0.5,
            tool_node=0.5,
            fatal=0.5 * where.may_fail,
            workflow=grows,
            dynamic=4 * grows,
        )
        if kind in ("workflow", "dynamic"):
            self.grow()
            return getattr(self, kind)(where)
        if kind == "llm":
            # ADK would take each text for the node's output, of which there may be only one.
            return self.llm(where) | dict.fromkeys(("speaks_first", "runs_code", "says_goodbye"), False)
        if kind == "custom":
            return self.custom(where)
        part = self.part(kind, work=self.work(where))
        if kind == "function":
            part["returns"] = self.pick(receipt=5, none=2, model=1, state=1)
            part["is_async"] = self.chance("is_async", 0.7)
            part["has_timeout"] = self.chance("has_timeout", 0.1)
        elif kind == "generator":
            part["script"] = self.some(1, 3, lambda: self.pick(progress=3, state=2, partial=1, work=2))
            part["script"].insert(self.random.randint(0, len(part["script"])), "work")
            part["script"].insert(self.random.choice([0, 9, 9, 9]), self.pick(output=4, progress=1))
        elif kind == "flaky":
            part["failures"] = self.random.randint(1, 2)
            part["reports_progress"] = self.chance("reports_progress", 0.3)
        elif kind == "fatal":
            part["stops_a_sibling"] = self.chance("stops_a_sibling", 0.4)
        return part

    def dynamic(self, where):
        """A node that calls `run_node`."""
        kind = self.pick(in_turn=3, gather=3, handled_error=2, handled_timeout=1.5, first_wins=1, retried=1.5)
        if kind == "gather":
            chains = self.some(2, 3, lambda: self.chain(self.beside_others(where, may_ask=False)))
            # All chains end in one node, whose runs ADK numbers in their order of arrival.
            part = self.part(kind, chains=chains, last=self.copies(where), sub_branch=self.chance("sub_branch", 0.5))
        elif kind == "in_turn":
            part = self.part(kind, children=self.some(1, 3, lambda: self.node(where.below())))
            part["as_output"] = self.chance("as_output", 0.25)
        elif kind in ("first_wins", "retried"):
            part = self.part(kind, child=self.node(where.below(may_ask=False, may_fail=False, is_racing=True)))
        else:
            # After a reply ADK would run what has failed again.
            part = self.part(kind, fallback=self.node(where.below(may_ask=False)))
            part["is_nested"] = self.chance("is_nested", 0.5)
        return part | {"work": self.work(where), "acts_first": self.chance("acts_first", 0.3)}

    # Agents

    def agent(self, where):
        kind = self.pick(llm=4, custom=1, composite=self.may_grow(where))
        return getattr(self, kind)(where)

    def callbacks(self, names):
        return self.random.sample(names, self.random.randint(1, 2)) if self.chance("callbacks", 0.3) else []

    def composite(self, where):
        self.grow()
        kind = self.pick(sequential=2, loop_agent=2, parallel=2, delegating=1)
        inner = where.below(may_ask=where.may_ask and kind == "sequential", may_run_nodes=False)
        agents = self.some(2, 2, lambda: self.agent(self.beside_others(inner) if kind == "parallel" else inner))
        part = self.part(kind, agents=agents, callbacks=self.callbacks(AGENT_CALLBACKS), work=self.work(where))
        return part | ({"exits": self.chance("exits", 0.5)} if kind == "loop_agent" else {})

    def custom(self, where):
        return self.part("custom", work=self.work(where), callbacks=self.callbacks(AGENT_CALLBACKS))

    def chat(self, where):
        """An agent that talks to the user, and may hand over to others."""
        part = self.llm(where, is_chat=True)
        if self.may_grow(where) and self.chance("transfer", 0.35):
            self.grow()
            target = self.composite(where.below()) if self.chance("composite", 0.3) else self.chat(where.below())
            part["plan"].append([self.part("transfer", agent=target)])
        return part

    def llm(self, where, is_chat=False):
        def calls():
            if self.chance("parallel_tools", 0.3):
                return self.some(2, 3, lambda: self.tool(self.beside_others(where), is_chat=False))
            return [self.tool(where, is_chat)]

        part = self.part("llm", plan=self.some(int(where.depth == 0), 3 if where.depth == 0 else 1, calls))
        part |= {"callbacks": self.callbacks(LLM_CALLBACKS), "work": self.work(where)}
        chances = {"fixed_ids": 0.15, "output_key": 0.25, "toolset": 0.2, "speaks_first": 0.15, "runs_code": 0.12}
        chances |= {"answers_from_a_cache": 0.3 * ("before_tool" in part["callbacks"]), "reads_state": 0.2}
        chances["says_goodbye"] = 0.7 * ("after_agent" in part["callbacks"])
        part |= {feature: True for feature, probability in chances.items() if self.chance(feature, probability)}
        if any(tool["kind"] not in ("tool", "failing_tool", "agent_tool") for step in part["plan"] for tool in step):
            part.pop("fixed_ids", None)  # ADK finds a question, and a sub-agent's run, by the id of its call.
        if where.is_racing:
            part.pop("runs_code", None)  # ADK keeps the results of all agents under one state key.
        if self.chance("model_fails", 0.05):
            part["model_fails"] = True
        return part | ({"parallel_tools": True} if any(len(step) > 1 for step in part["plan"]) else {})

    def tool(self, where, is_chat):
        grows, asks = self.may_grow(where), int(where.may_ask)
        kind = self.pick(
            tool=8,
            failing_tool=1,
            confirmed_tool=1.5 * asks,
            long_running_tool=1.5 * asks,
            asking_a_model=1,
            tool_with_nodes=grows * where.may_run_nodes,
            agent_tool=2 * grows,
            single_turn=2 * grows * is_chat,
            task=2 * grows * is_chat,
            workflow_tool=1.5 * grows * where.may_run_nodes,
        )
        inner = where.below(may_ask=False, may_fail=False)
        if kind == "tool_with_nodes":
            self.grow()
            return self.part(kind, children=self.some(1, 2, lambda: self.node(inner)), work=self.work(where))
        if kind in ("agent_tool", "single_turn", "task", "workflow_tool"):
            self.grow()
            draw = {"agent_tool": self.agent, "workflow_tool": self.workflow}.get(kind, self.llm)
            return self.part(kind, agent=draw(inner))
        part = self.part(kind, work=self.work(where), is_async=self.chance("is_async", 0.7))
        return part | ({"returns": self.pick(receipt=1, none=1)} if kind == "long_running_tool" else {})
