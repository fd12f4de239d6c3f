"""Restart scenarios made of function nodes."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from google.adk import Context
from google.adk.events import Event, EventActions, RequestInput
from google.adk.workflow import DEFAULT_ROUTE, START, JoinNode, RetryConfig, Workflow, node
from pydantic import BaseModel

from session_store.testing._checks import SOME_TIME
from session_store.testing._legs import Answer, Resume
from session_store.testing._restart import Leg, Scenario, in_first_leg, ran
from session_store.testing._worker import die

YES = Answer({"ok": True})


class Approval(BaseModel):
    ok: bool


class Purchase(BaseModel):
    item: str
    amount: int


def step(name: str, work: Callable[[Any], Any] = lambda value: value, **options: Any) -> Any:
    """A node that is counted. By default it passes its input on."""

    def body(node_input: Any) -> Any:
        ran(name)
        return work(node_input)

    return node(body, name=name, **options)


def gives(name: str, value: Any) -> Any:
    return step(name, lambda _: value)


def routes(name: str, route: Any) -> Any:
    return step(name, lambda _: Event(output=name, actions=EventActions(route=route)))


def pause(name: str) -> RequestInput:
    return RequestInput(interrupt_id=name, message="Go on?", response_schema=Approval)


def ask(name: str = "ask") -> Any:
    """A node that pauses. The reply becomes its output."""
    return step(name, lambda _: pause(name))


def hold(name: str = "hold") -> Any:
    """A node that pauses, and then passes on the input that ADK rebuilt for it from the session."""

    def body(ctx: Context, node_input: Any) -> Iterator[Any]:
        if name in ctx.resume_inputs:
            yield Event(output={"held": node_input})
        else:
            ran(name)
            yield pause(name)

    return node(body, name=name, rerun_on_resume=True)


def flow(*edges: Any, name: str = "flow") -> Workflow:
    return Workflow(name=name, edges=list(edges))


def routed_approval() -> Workflow:
    def triage(node_input: Purchase) -> Event:
        ran("triage")
        route = "review" if node_input.amount > 100 else "automatic"
        actions = EventActions(route=route, state_delta={"amount": node_input.amount})
        return Event(output=node_input.item, actions=actions)

    def pay(amount: int, node_input: Approval) -> Event:
        ran("pay")
        actions = EventActions(state_delta={"paid": node_input.ok})
        return Event(output=f"paid {amount}", actions=actions)

    review = ask("review")
    return flow(
        (START, gives("intake", Purchase(item="laptop", amount=1200)), triage),
        (triage, {"review": review, "automatic": step("approve")}),
        (review, pay),
    )


def typed_route(route: Any, *decoys: Any) -> Workflow:
    """Only `route`, with its type, leads to the pause."""
    decide, right = routes("decide", route), hold()
    targets = {decoy: step(f"decoy{index}") for index, decoy in enumerate(decoys)}
    return flow((START, decide), (decide, {route: right, **targets}), (right, step("finish")))


def default_route() -> Workflow:
    decide, right = routes("decide", "unlisted"), hold()
    return flow((START, decide), (decide, {"listed": step("decoy"), DEFAULT_ROUTE: right}), (right, step("finish")))


def list_route() -> Workflow:
    decide, join = routes("decide", ["legal", 2]), JoinNode(name="join")
    legal, finance = hold("legal"), step("finance")
    targets = {"legal": legal, 2: finance, "2": step("decoy"), DEFAULT_ROUTE: step("fallback")}
    return flow((START, decide), (decide, targets), (legal, join), (finance, join), (join, step("finish")))


def routed_loop() -> Workflow:
    def draft(ctx: Context) -> str:
        ctx.state["round"] = ctx.state.get("round", 0) + 1
        ran(f"draft{ctx.state['round']}")
        return "drafted"

    def review(ctx: Context) -> RequestInput:
        return pause(f"review{ctx.state['round']}")

    def judge(node_input: Approval) -> Event:
        ran("judge")
        return Event(output=node_input.ok, actions=EventActions(route="done" if node_input.ok else "again"))

    return flow((START, draft, review, judge), (judge, {"again": draft, "done": gives("publish", "out")}))


def dynamic_chain() -> Workflow:
    async def chain(ctx: Context) -> list[Any]:
        results = []
        for index in 1, 2, 3:
            results.append(await ctx.run_node(step(f"work{index}", lambda value: value * 10), index))
            results.append((await ctx.run_node(ask(f"ask{index}")))["ok"])
        return results

    return flow((START, node(chain, rerun_on_resume=True), step("finish")))


_FALSY = {"zero": 0, "no": False, "blank": "", "no_items": [], "no_keys": {}}


def falsy_join() -> Workflow:
    branches = (*(gives(name, value) for name, value in _FALSY.items()), ask())
    return flow((START, branches, JoinNode(name="join"), step("finish")))


def two_pauses() -> Workflow:
    left, right, join = ask("left"), ask("right"), JoinNode(name="join")
    return flow(
        (START, left, step("after_left"), join),
        (START, right, step("after_right"), join),
        (join, step("finish")),
    )


def parallel_workers() -> Workflow:
    def price(ctx: Context, node_input: int) -> Iterator[Any]:
        if node_input == 2 and "price" not in ctx.resume_inputs:
            yield pause("price")
        else:
            ran(f"price{node_input}")
            yield Event(output=node_input * 10)

    def tag(node_input: int) -> str:
        ran(f"tag{node_input}")
        return f"#{node_input}"

    workers = node(price, parallel_worker=True, rerun_on_resume=True), node(tag, parallel_worker=True)
    return flow((START, gives("split", [1, 3, 2]), *workers, hold(), step("finish")))


def nested_workflow() -> Workflow:
    inner = flow((START, step("prepare"), hold("inner_hold"), step("conclude")), name="inner")
    return flow((START, gives("before", "order"), inner, hold(), step("finish")))


def use_as_output() -> Workflow:
    async def parent(ctx: Context) -> None:
        ran("parent")
        await ctx.run_node(gives("child", "from the child"), use_as_output=True)

    return flow((START, node(parent, rerun_on_resume=True), hold(), step("finish")))


def retried_node() -> Workflow:
    failures = [ConnectionError("try again")] * 2

    def flaky(_: Any) -> str:
        if failures:
            raise failures.pop()
        return "third time"

    retries = RetryConfig(max_attempts=3, initial_delay=0.001, jitter=0)
    return flow((START, step("flaky", flaky, retry_config=retries), hold(), step("finish")))


def _interrupted_payment(mishap: Callable[[], None]) -> Workflow:
    def charge(order: str) -> str:
        if in_first_leg():
            mishap()
        return f"charged {order}"

    return flow((START, gives("reserve", "order"), step("charge", charge), step("finish")))


def _refuse() -> None:
    raise ConnectionError("the bank is down")


def _frozen() -> float:
    return SOME_TIME


def _five_seconds_behind() -> float:
    return time.time() - 5


def long_chain() -> Workflow:
    steps = [step(name) for name in "bcde"]
    return flow((START, gives("a", 1), hold("first"), *steps, hold("second"), step("finish")))


def held(name: str, build: Callable[[], Any], before: str, value: Any, **options: Any) -> Scenario:
    """`before` runs, the workflow pauses in `hold`, and `value` must reach `finish` in the next process."""
    legs = [Leg("start", f"{before} hold"), Leg(YES, "finish")]
    return Scenario(name, build, legs, {"held": value}, **options)


def _chain_with_clocks(name: str, *clocks: Callable[[], float]) -> Scenario:
    turns: list[tuple[Any, str]] = [("start", "a first"), (YES, "b c d e second"), (YES, "finish")]
    legs = [Leg(action, runs, clock=clock) for (action, runs), clock in zip(turns, clocks, strict=True)]
    effect = "resume depends on the hosts' clocks"
    return Scenario(name, long_chain, legs, {"held": {"held": 1}}, level="advisable", effect=effect)


WORKFLOW_SCENARIOS = [
    Scenario(
        "routed_approval",
        routed_approval,
        [Leg("buy a laptop", "intake triage review", killed=True), Leg(YES, "pay")],
        "paid 1200",
        state={"amount": 1200, "paid": True},
    ),
    held("bool_route", functools.partial(typed_route, False, True, "False", "false"), "decide", "decide"),
    held("int_route", functools.partial(typed_route, 2, "2", DEFAULT_ROUTE), "decide", "decide"),
    held("default_route", default_route, "decide", "decide"),
    Scenario(
        "list_route",
        list_route,
        [Leg("start", "decide legal finance"), Leg(YES, "finish")],
        {"legal": {"held": "decide"}, "finance": "decide"},
    ),
    Scenario(
        "routed_loop",
        routed_loop,
        [Leg("start", "draft1"), Leg(Answer({"ok": False}), "judge draft2"), Leg(YES, "judge publish")],
        "out",
        state={"round": 2},
    ),
    Scenario(
        "dynamic_chain",
        dynamic_chain,
        [
            Leg("start", "work1 ask1"),
            Leg(YES, "work2 ask2"),
            Leg(Answer({"ok": False}), "work3 ask3"),
            Leg(YES, "finish"),
        ],
        [10, True, 20, False, 30, True],
    ),
    Scenario(
        "join_with_falsy_outputs",
        falsy_join,
        [Leg("start", " ".join([*_FALSY, "ask"])), Leg(YES, "finish")],
        {**_FALSY, "ask": {"ok": True}},
    ),
    Scenario(
        "two_pauses_answered_in_reverse",
        two_pauses,
        [
            Leg("start", "left right"),
            Leg(Answer({"ok": False}, to="right"), "after_right"),
            Leg(Answer({"ok": True}, to="left"), "after_left finish"),
        ],
        {"after_left": {"ok": True}, "after_right": {"ok": False}},
    ),
    Scenario(
        "parallel_workers",
        parallel_workers,
        [Leg("start", "split price1 price3"), Leg(YES, "price2 tag10 tag20 tag30 hold"), Leg(YES, "finish")],
        {"held": ["#10", "#30", "#20"]},
    ),
    Scenario(
        "nested_workflow",
        nested_workflow,
        [Leg("start", "before prepare inner_hold"), Leg(YES, "conclude hold"), Leg(YES, "finish")],
        {"held": {"held": "order"}},
    ),
    held("use_as_output", use_as_output, "parent child", "from the child"),
    held("retried_node", retried_node, "flaky flaky flaky", "third time"),
    Scenario(
        "failed_node",
        functools.partial(_interrupted_payment, _refuse),
        [Leg("start", "reserve charge", raises="the bank is down"), Leg(Resume(), "charge finish")],
        "charged order",
    ),
    Scenario(
        "killed_in_mid_run",
        functools.partial(_interrupted_payment, die),
        [Leg("start", "reserve charge", killed=True), Leg(Resume(), "charge finish")],
        "charged order",
    ),
    _chain_with_clocks("frozen_clock", _frozen, _frozen, _frozen),
    _chain_with_clocks("second_host_behind", time.time, _five_seconds_behind, time.time),
]
