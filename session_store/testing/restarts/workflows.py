"""Restart scenarios made of function nodes."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from google.adk import Context
from google.adk.events import Event, EventActions, RequestInput
from google.adk.workflow import DEFAULT_ROUTE, START, JoinNode, RetryConfig, Workflow, node
from pydantic import BaseModel

from session_store.testing.processes.notes import kill_this_process
from session_store.testing.restarts.legs import Reply, Resume
from session_store.testing.restarts.scenario import Leg, Scenario, in_first_leg, record_work
from session_store.testing.support.events import BASE_TIMESTAMP

YES = Reply({"ok": True})


class Approval(BaseModel):
    ok: bool


class Purchase(BaseModel):
    item: str
    amount: int


def recorded_node(name: str, work: Callable[[Any], Any] = lambda value: value, **options: Any) -> Any:
    """A node that records each time it runs. By default it passes its input on."""

    def body(node_input: Any) -> Any:
        record_work(name)
        return work(node_input)

    return node(body, name=name, **options)


def constant_node(name: str, value: Any) -> Any:
    return recorded_node(name, lambda _: value)


def routing_node(name: str, route: Any) -> Any:
    return recorded_node(name, lambda _: Event(output=name, actions=EventActions(route=route)))


def interrupt(name: str) -> RequestInput:
    return RequestInput(interrupt_id=name, message="Go on?", response_schema=Approval)


def asking_node(name: str = "ask") -> Any:
    """A node that interrupts. The reply becomes its output."""
    return recorded_node(name, lambda _: interrupt(name))


def holding_node(name: str = "hold") -> Any:
    """A node that interrupts, and after the reply passes on the input that ADK rebuilt for it from the session."""

    def body(ctx: Context, node_input: Any) -> Iterator[Any]:
        if name in ctx.resume_inputs:
            yield Event(output={"held": node_input})
        else:
            record_work(name)
            yield interrupt(name)

    return node(body, name=name, rerun_on_resume=True)


def workflow_of(*edges: Any, name: str = "flow") -> Workflow:
    return Workflow(name=name, edges=list(edges))


def routed_approval() -> Workflow:
    def triage(node_input: Purchase) -> Event:
        record_work("triage")
        route = "review" if node_input.amount > 100 else "automatic"
        actions = EventActions(route=route, state_delta={"amount": node_input.amount})
        return Event(output=node_input.item, actions=actions)

    def pay(amount: int, node_input: Approval) -> Event:
        record_work("pay")
        actions = EventActions(state_delta={"paid": node_input.ok})
        return Event(output=f"paid {amount}", actions=actions)

    review = asking_node("review")
    return workflow_of(
        (START, constant_node("intake", Purchase(item="laptop", amount=1200)), triage),
        (triage, {"review": review, "automatic": recorded_node("approve")}),
        (review, pay),
    )


def typed_route(route: Any, *decoys: Any) -> Workflow:
    """Only `route` leads to the interrupt. The decoys are what it would become if its type were lost."""
    decide, right = routing_node("decide", route), holding_node()
    targets = {decoy: recorded_node(f"decoy{index}") for index, decoy in enumerate(decoys)}
    return workflow_of((START, decide), (decide, {route: right, **targets}), (right, recorded_node("finish")))


def default_route() -> Workflow:
    decide, right = routing_node("decide", "unlisted"), holding_node()
    return workflow_of(
        (START, decide),
        (decide, {"listed": recorded_node("decoy"), DEFAULT_ROUTE: right}),
        (right, recorded_node("finish")),
    )


def list_route() -> Workflow:
    decide, join = routing_node("decide", ["legal", 2]), JoinNode(name="join")
    legal, finance = holding_node("legal"), recorded_node("finance")
    targets = {"legal": legal, 2: finance, "2": recorded_node("decoy"), DEFAULT_ROUTE: recorded_node("fallback")}
    return workflow_of(
        (START, decide), (decide, targets), (legal, join), (finance, join), (join, recorded_node("finish"))
    )


def routed_loop() -> Workflow:
    def draft(ctx: Context) -> str:
        ctx.state["round"] = ctx.state.get("round", 0) + 1
        record_work(f"draft{ctx.state['round']}")
        return "drafted"

    def review(ctx: Context) -> RequestInput:
        return interrupt(f"review{ctx.state['round']}")

    def judge(node_input: Approval) -> Event:
        record_work("judge")
        return Event(output=node_input.ok, actions=EventActions(route="done" if node_input.ok else "again"))

    return workflow_of(
        (START, draft, review, judge), (judge, {"again": draft, "done": constant_node("publish", "out")})
    )


def dynamic_chain() -> Workflow:
    async def chain(ctx: Context) -> list[Any]:
        results = []
        for index in 1, 2, 3:
            results.append(await ctx.run_node(recorded_node(f"work{index}", lambda value: value * 10), index))
            results.append((await ctx.run_node(asking_node(f"ask{index}")))["ok"])
        return results

    return workflow_of((START, node(chain, rerun_on_resume=True), recorded_node("finish")))


_FALSY = {"zero": 0, "no": False, "blank": "", "no_items": [], "no_keys": {}}


def falsy_join() -> Workflow:
    branches = (*(constant_node(name, value) for name, value in _FALSY.items()), asking_node())
    return workflow_of((START, branches, JoinNode(name="join"), recorded_node("finish")))


def two_interrupts() -> Workflow:
    left, right, join = asking_node("left"), asking_node("right"), JoinNode(name="join")
    return workflow_of(
        (START, left, recorded_node("after_left"), join),
        (START, right, recorded_node("after_right"), join),
        (join, recorded_node("finish")),
    )


def parallel_workers() -> Workflow:
    def price(ctx: Context, node_input: int) -> Iterator[Any]:
        if node_input == 2 and "price" not in ctx.resume_inputs:
            yield interrupt("price")
        else:
            record_work(f"price{node_input}")
            yield Event(output=node_input * 10)

    def tag(node_input: int) -> str:
        record_work(f"tag{node_input}")
        return f"#{node_input}"

    workers = node(price, parallel_worker=True, rerun_on_resume=True), node(tag, parallel_worker=True)
    return workflow_of((START, constant_node("split", [1, 3, 2]), *workers, holding_node(), recorded_node("finish")))


def nested_workflow() -> Workflow:
    inner = workflow_of(
        (START, recorded_node("prepare"), holding_node("inner_hold"), recorded_node("conclude")), name="inner"
    )
    return workflow_of((START, constant_node("before", "order"), inner, holding_node(), recorded_node("finish")))


def use_as_output() -> Workflow:
    async def parent(ctx: Context) -> None:
        record_work("parent")
        await ctx.run_node(constant_node("child", "from the child"), use_as_output=True)

    return workflow_of((START, node(parent, rerun_on_resume=True), holding_node(), recorded_node("finish")))


def retried_node() -> Workflow:
    failures = [ConnectionError("try again")] * 2

    def flaky(_: Any) -> str:
        if failures:
            raise failures.pop()
        return "third time"

    retries = RetryConfig(max_attempts=3, initial_delay=0.001, jitter=0)
    return workflow_of(
        (START, recorded_node("flaky", flaky, retry_config=retries), holding_node(), recorded_node("finish"))
    )


def _failing_payment(fail: Callable[[], None]) -> Workflow:
    def charge(order: str) -> str:
        if in_first_leg():
            fail()
        return f"charged {order}"

    return workflow_of(
        (START, constant_node("reserve", "order"), recorded_node("charge", charge), recorded_node("finish"))
    )


def _refuse() -> None:
    raise ConnectionError("the bank is down")


def _frozen() -> float:
    return BASE_TIMESTAMP


def _five_seconds_behind() -> float:
    return time.time() - 5


def long_chain() -> Workflow:
    steps = [recorded_node(name) for name in "bcde"]
    return workflow_of(
        (START, constant_node("a", 1), holding_node("first"), *steps, holding_node("second"), recorded_node("finish"))
    )


def holding_scenario(name: str, build: Callable[[], Any], before: str, value: Any, **options: Any) -> Scenario:
    """Two legs: the nodes in `before` run and `hold` interrupts; then `value` must reach `finish` in a new process."""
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
    holding_scenario("bool_route", functools.partial(typed_route, False, True, "False", "false"), "decide", "decide"),
    holding_scenario("int_route", functools.partial(typed_route, 2, "2", DEFAULT_ROUTE), "decide", "decide"),
    holding_scenario("default_route", default_route, "decide", "decide"),
    Scenario(
        "list_route",
        list_route,
        [Leg("start", "decide legal finance"), Leg(YES, "finish")],
        {"legal": {"held": "decide"}, "finance": "decide"},
    ),
    Scenario(
        "routed_loop",
        routed_loop,
        [Leg("start", "draft1"), Leg(Reply({"ok": False}), "judge draft2"), Leg(YES, "judge publish")],
        "out",
        state={"round": 2},
    ),
    Scenario(
        "dynamic_chain",
        dynamic_chain,
        [
            Leg("start", "work1 ask1"),
            Leg(YES, "work2 ask2"),
            Leg(Reply({"ok": False}), "work3 ask3"),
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
        two_interrupts,
        [
            Leg("start", "left right"),
            Leg(Reply({"ok": False}, to="right"), "after_right"),
            Leg(Reply({"ok": True}, to="left"), "after_left finish"),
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
    holding_scenario("use_as_output", use_as_output, "parent child", "from the child"),
    holding_scenario("retried_node", retried_node, "flaky flaky flaky", "third time"),
    Scenario(
        "failed_node",
        functools.partial(_failing_payment, _refuse),
        [Leg("start", "reserve charge", raises="the bank is down"), Leg(Resume(), "charge finish")],
        "charged order",
    ),
    Scenario(
        "killed_in_mid_run",
        functools.partial(_failing_payment, kill_this_process),
        [Leg("start", "reserve charge", killed=True), Leg(Resume(), "charge finish")],
        "charged order",
    ),
    _chain_with_clocks("frozen_clock", _frozen, _frozen, _frozen),
    _chain_with_clocks("second_host_behind", time.time, _five_seconds_behind, time.time),
]
