"""Builds the workflows and nodes of a case."""

import asyncio
import datetime
import decimal

import pydantic
from google.adk import Event, Workflow
from google.adk.events import RequestInput
from google.adk.tools import FunctionTool
from google.adk.workflow import START, JoinNode, RetryConfig, node
from google.genai import types

from tests.generated.work import NO_STATE, act, pause, receipt

# Long enough for a busy machine to start the node.
TIMEOUT_SECONDS = 0.3


class Declined(Exception):
    pass


class Invoice(pydantic.BaseModel):
    receipt: str
    amount: decimal.Decimal
    due: datetime.date


class NodeBuilder:
    """Has a method for each kind of part. `building.Builder` adds those for agents."""

    def __init__(self, observer):
        self.observer = observer

    def build(self, part, **options):
        return getattr(self, part["kind"])(part, **options)

    def act(self, part, context, given=None, **options):
        return act(self.observer, part["name"], part["work"], context, given, **options)

    def workflow(self, part, **options):
        edges, ends = [], [START]
        for stage in part["stages"]:
            is_one_node = stage["kind"] not in ("route", "loop", "join", "fan_in", "workers")
            ends = self.link(edges, ends, [stage]) if is_one_node else self.build(stage, edges=edges, ends=ends)
        return Workflow(name=part["name"], edges=edges, timeout=60 if part.get("has_timeout") else None, **options)

    def link(self, edges, ends, chain):
        """Adds a chain of parts after each of `ends`, and returns its own end."""
        for each in chain:
            following = node(self.build(each)) if isinstance(each, dict) else each
            edges += [(end, following) for end in ends]
            ends = [following]
        return ends

    # Stages. Each adds its edges after `ends`, and returns its own.

    def route(self, part, edges, ends):
        def choose(ctx):
            value = ctx.state.get(part["by"], 0)
            return Event(output="chosen", route=str((len(value) if isinstance(value, list) else value) % 2))

        [chooser] = self.link(edges, ends, [node(choose, name=part["name"])])
        options = [node(self.build(option)) for option in part["options"]]
        edges.append((chooser, {str(number): option for number, option in enumerate(options)}))
        return self.link(edges, options, [_passing_on(f"{part['name']}_end")])

    def loop(self, part, edges, ends):
        def check(ctx):
            return Event(output=f"pass {ctx.run_id}", route="again" if int(ctx.run_id) < part["passes"] else "done")

        [body] = self.link(edges, ends, [part["body"]])
        [checker] = self.link(edges, [body], [node(check, name=part["name"])])
        edges.append((checker, {"again": body, "done": (end := _passing_on(f"{part['name']}_end"))}))
        return [end]

    def join(self, part, edges, ends):
        last = [end for branch in part["branches"] for end in self.link(edges, ends, branch)]
        return self.link(edges, last, [JoinNode(name=part["name"]), _passing_on(f"{part['name']}_end", _sorted)])

    def fan_in(self, part, edges, ends):
        last = [end for branch in part["branches"] for end in self.link(edges, ends, branch)]
        return self.link(edges, last, [part["merge"]])

    def workers(self, part, edges, ends):
        items = node(lambda: [f"item {n}" for n in range(part["count"])], name=part["name"])
        worker = node(self.build(part["worker"]), parallel_worker=True)
        limit = next(name for name in ("max_parallel_workers", "max_concurrency") if hasattr(worker, name))
        setattr(worker, limit, part["limit"])
        return self.link(edges, ends, [items, worker])

    # Nodes

    def function(self, part):
        def plain(ctx, node_input=None):
            seen = self.act(part, ctx, node_input)
            return {
                "receipt": {"receipt": receipt(), "seen": seen},
                "model": Invoice(receipt=receipt(), amount="10.50", due="2030-01-01"),
                "state": Event(state={part["name"]: receipt()}),
            }.get(part["returns"])

        async def waiting(ctx, node_input=None):
            await pause(part["work"], 3 if node_input == "item 0" else 1)
            return plain(ctx, node_input)

        timeout = 60 if part.get("has_timeout") else None
        return node(waiting if part["is_async"] else plain, name=part["name"], timeout=timeout)

    def generator(self, part):
        async def run(ctx, node_input=None):
            # No receipts: what it has stored before it is cut off stays, so it must say the same again.
            seen = None
            for number, line in enumerate(part["script"]):
                await pause(part["work"])
                if line == "work":
                    seen = self.act(part, ctx, node_input, label=str(number))
                elif line == "state":
                    yield Event(state={part["name"]: number})
                elif line == "output":
                    yield Event(output={"seen": seen})
                else:
                    yield Event(content=types.ModelContent(f"{line} {number}"), partial=line == "partial" or None)

        return node(run, name=part["name"])

    def ask(self, part):
        def run(ctx, node_input=None):
            self.act(part, ctx, node_input)
            yield RequestInput(message=part["name"])

        return node(run, name=part["name"])

    def ask_again(self, part):
        async def run(ctx, node_input=None):
            question = f"question of {ctx.node_path}"
            if question not in ctx.resume_inputs:
                yield RequestInput(interrupt_id=question, message=part["name"])
                return
            yield Event(content=types.ModelContent("Thank you"))
            yield Event(output={"seen": self.act(part, ctx, ctx.resume_inputs[question])})

        return node(run, name=part["name"], rerun_on_resume=True)

    def flaky(self, part):
        async def run(ctx, node_input=None):
            await pause(part["work"])
            if ctx.attempt_count <= part["failures"]:
                act(self.observer, f"{part['name']}_tries", NO_STATE, ctx, label="try")
                raise Declined(f"attempt {ctx.attempt_count}")
            return {"receipt": receipt(), "seen": self.act(part, ctx, node_input)}

        async def with_progress(ctx, node_input=None):
            yield Event(content=types.ModelContent("Trying"))
            yield Event(output=(await run(ctx, node_input))["seen"])

        return node(with_progress if part["reports_progress"] else run, name=part["name"], retry_config=_retries())

    def tool_node(self, part):
        def tool(tool_context):
            return {"receipt": receipt(), "seen": self.act(part, tool_context)}

        tool.__name__ = part["name"]
        arguments = node(lambda: {}, name=f"{part['name']}_arguments")
        return Workflow(name=f"{part['name']}_both", edges=[(START, arguments, FunctionTool(tool))])

    def fatal(self, part):
        async def run(ctx, node_input=None):
            await asyncio.sleep(0.05 * bool(part.get("stops_a_sibling")))
            self.act(part, ctx, node_input)
            raise Declined(receipt())

        failing = node(run, name=part["name"])
        if not part.get("stops_a_sibling"):
            return failing
        return Workflow(name=f"{part['name']}_both", edges=[(START, (self.hanging(part), failing))])

    def hanging(self, part, timeout=None):
        async def run(ctx):
            act(self.observer, f"{part['name']}_hangs", NO_STATE, ctx)
            await asyncio.Event().wait()

        return node(run, name=f"{part['name']}_hangs", timeout=timeout)

    # Nodes that call `run_node`

    def calling(self, part, call_others, **options):
        async def run(ctx, node_input=None):
            if part["acts_first"]:  # It runs again after each reply, when the state may be another.
                act(self.observer, f"{part['name']}_begins", NO_STATE, ctx, label="first")
            results = await call_others(ctx)
            seen = self.act(part, ctx, results)
            return None if part.get("as_output") else {"receipt": receipt(), "seen": seen}

        return node(run, name=part["name"], rerun_on_resume=True, **options)

    def in_turn(self, part):
        *children, last = [self.build(child) for child in part["children"]]

        async def call_each(ctx):
            value = await one_after_another(ctx, children, "start")
            return await ctx.run_node(last, value, use_as_output=part["as_output"])

        return self.calling(part, call_each)

    def retried(self, part):
        """It fails once, after its child has finished."""
        child = self.build(part["child"])

        async def call_and_fail(ctx):
            result = await ctx.run_node(child, "start")
            if ctx.attempt_count == 1:
                raise Declined("once")
            return result

        return self.calling(part, call_and_fail, retry_config=_retries())

    def first_wins(self, part):
        child, loser = self.build(part["child"]), self.hanging(part)

        async def race(ctx):
            losing = asyncio.ensure_future(ctx.run_node(loser, use_sub_branch=True))
            try:
                await asyncio.sleep(0.05)
                return await ctx.run_node(child, "start")
            finally:
                losing.cancel()
                await asyncio.wait([losing])

        return self.calling(part, race)

    def gather(self, part):
        last = self.build(part["last"])
        chains = [[self.build(each) for each in chain] for chain in part["chains"]]
        options = {"use_sub_branch": part["sub_branch"]}

        async def one(ctx, number, chain):
            result = await one_after_another(ctx, chain, f"item {number}", **options)
            return [result, await ctx.run_node(last, f"item {number}", **options)]

        return self.calling(part, lambda ctx: asyncio.gather(*(one(ctx, *each) for each in enumerate(chains))))

    def handled_error(self, part):
        failing = self.fatal({"name": f"{part['name']}_fails", "work": NO_STATE})
        return self.handling(part, _after_a_step(failing) if part["is_nested"] else failing)

    def handled_timeout(self, part):
        if part["is_nested"]:
            return self.handling(part, _after_a_step(self.hanging(part), timeout=3 * TIMEOUT_SECONDS))
        return self.handling(part, self.hanging(part, TIMEOUT_SECONDS))

    def handling(self, part, failing):
        fallback = self.build(part["fallback"])

        async def call_both(ctx):
            try:
                return await ctx.run_node(failing)
            except Exception as error:
                cause = getattr(error, "error", error)
                return await ctx.run_node(fallback, f"{type(cause).__name__}: {cause}")

        return self.calling(part, call_both)


async def one_after_another(ctx, nodes, value, **options):
    for each in nodes:
        value = await ctx.run_node(each, value, **options)
    return value


def _after_a_step(last, **options):
    return Workflow(name=f"around_{last.name}", edges=[(START, _passing_on("first"), last)], **options)


def _retries():
    return RetryConfig(max_attempts=3, initial_delay=0.002)


def _passing_on(name, change=lambda value: value):
    return node(lambda node_input=None: [change(node_input)], name=name)


def _sorted(outputs):
    """A join's keys come in the order of a set, which differs between interpreters."""
    return dict(sorted(outputs.items()))
