"""Each verdict is held against what a real resume then does."""

import pytest
from google.adk import Event, Workflow
from google.adk.agents import LlmAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import RequestInput
from google.adk.tools import FunctionTool
from google.adk.workflow import FunctionNode
from google.adk.workflow.utils._replay_sequence_barrier import ReplaySequenceBarrier
from pydantic import BaseModel

from session_store import ColumnSessionService, adk
from session_store.errors import InvalidInputError
from session_store.operations import list_interrupts
from session_store.replay import Verdict, assert_resumes, check_resume
from tests.replay.support import Model, found, record, runner_for, send, work
from tests.runs.support import Gate, asked, crash, durable, held_at, payment

pytestmark = pytest.mark.skipif(adk.RELEASE < (2, 11), reason="earlier releases go wrong in other ways")


class Decision(BaseModel):
    approved: bool


class ReasonedDecision(Decision):
    reason: str


def step(name, does, result, **options):
    def body(ctx):
        work.append(does)
        return result() if callable(result) else result

    return FunctionNode(func=body, name=name, **options)


def question(name, model=Decision):
    return step(name, "ask", lambda: RequestInput(response_schema=model))


def refund(name="refund", hold="hold", route="large", ask="ask", pay="pay", model=Decision, added=None):
    def decide(node_input: model):
        work.append("decide")
        return Event(output=1, route="yes")

    def with_added(place, *nodes):
        return (step("fraud", "fraud", 1), *nodes) if added == place else nodes

    first = with_added("first", step(hold, "hold", lambda: Event(output=1, route=route)))
    middle, last = (
        with_added("between", question(ask, model), FunctionNode(func=decide)),
        with_added("later", step(pay, "pay", "paid")),
    )
    edges = [("START", *first), (first[-1], {route: middle[0]}), middle, (middle[-1], {"yes": last[0]})]
    return Workflow(name=name, edges=edges + [last] * (len(last) > 1))


def chain(first="reserve", ask="ask"):
    async def order(ctx):
        await ctx.run_node(step(first, "hold", "held"))
        if (await ctx.run_node(question(ask)))["approved"]:
            return await ctx.run_node(step("pay", "pay", "paid"))

    return Workflow(name="orders", edges=[("START", FunctionNode(func=order, rerun_on_resume=True))])


def nested(inner="review"):
    review = Workflow(name=inner, edges=[("START", step("check", "hold", 1), question("ask"))])
    return Workflow(name="w", edges=[("START", step("check", "check", 1), review, step("pay", "pay", 1))])


def cashier(tool="pay", agent="cashier", resumable=False):
    def pay():
        work.append("pay")
        return "paid"

    pay.__name__ = tool
    root = LlmAgent(name=agent, model=Model(calls={"pay": {}}), tools=[FunctionTool(pay, require_confirmation=True)])
    return App(name="shop", root_agent=root, resumability_config=ResumabilityConfig(is_resumable=resumable))


async def really(url, agent, session_id, reply):
    async with ColumnSessionService(url) as service:
        try:
            events = await send(runner_for(agent, service), session_id, reply)
        except Exception:
            events = None
        waits = (await list_interrupts(service)).items
    if "hold" in work:
        return Verdict.REPEATS
    if waits and events:
        return Verdict.ASKS_AGAIN
    if events is None or any("error" in r.response for event in events for r in event.get_function_responses()):
        return Verdict.FAILS
    return Verdict.RESUMES if "pay" in work else Verdict.ENDS_SILENTLY


@pytest.fixture(autouse=True)
def an_impatient_adk(monkeypatch):
    def impatient(self, *arguments, original=ReplaySequenceBarrier.__init__, **options):
        original(self, *arguments, **options)
        self.timeout_sec = 0.5

    monkeypatch.setattr(ReplaySequenceBarrier, "__init__", impatient)


@pytest.mark.parametrize(
    ("build", "change", "verdict", "cause"),
    [
        (refund, {}, Verdict.RESUMES, "at node refund@1/decide@1"),
        (refund, {"route": "big"}, Verdict.ENDS_SILENTLY, "no longer leads to refund@1/ask@1"),
        (refund, {"ask": "ask_manager"}, Verdict.ASKS_AGAIN, "refund@1/ask@1 is gone"),
        (refund, {"hold": "reserve"}, Verdict.REPEATS, "refund@1/hold@1 is gone"),
        (refund, {"name": "refunds"}, Verdict.REPEATS, "refunds@1/hold@1 runs"),
        (refund, {"model": ReasonedDecision}, Verdict.FAILS, "it raises"),
        (refund, {"pay": "transfer"}, Verdict.RESUMES, "decide"),
        (refund, {"added": "first"}, Verdict.RESUMES, "after running refund@1/fraud@1"),
        (refund, {"added": "between"}, Verdict.RESUMES, "after running refund@1/fraud@1"),
        (refund, {"added": "later"}, Verdict.RESUMES, "decide"),
        (nested, {}, Verdict.RESUMES, "at node w@1/pay@1"),
        (nested, {"inner": "audit"}, Verdict.REPEATS, "w@1/audit@1/check@1 runs"),
        (chain, {}, Verdict.RESUMES, "at node orders@1/order@1/pay@1"),
        (chain, {"first": "block"}, Verdict.REPEATS, "reserve@1 is gone"),
        (chain, {"ask": "confirm"}, Verdict.ASKS_AGAIN, "ask@1 is gone"),
    ],
    ids=lambda value: value.__name__ if callable(value) else str(value),
)
async def test_a_deploy_of_a_workflow(sqlite_url, build, change, verdict, cause):
    session_id = await record(sqlite_url, build(), "go")
    judged, why = found(await check_resume(build(**change), sqlite_url))
    assert (judged, cause in why) == (verdict, True), why
    assert await really(sqlite_url, build(**change), session_id, {"approved": True}) == verdict


@pytest.mark.parametrize("resumable", [False, True])
@pytest.mark.parametrize("change", [{}, {"tool": "transfer"}, {"agent": "teller"}], ids=str)
async def test_a_deploy_of_a_tool_that_waits_for_confirmation(sqlite_url, change, resumable):
    session_id = await record(sqlite_url, cashier(resumable=resumable), "go")
    verdict, cause = found(await check_resume(cashier(**change, resumable=resumable), sqlite_url))
    assert (verdict is Verdict.RESUMES, cause == "at the tool pay") == (not change, not change)
    assert await really(sqlite_url, cashier(**change, resumable=resumable), session_id, True) == verdict


async def test_a_removed_node_fails_without_the_wait_that_adk_makes(sqlite_url, monkeypatch):
    monkeypatch.undo()
    old = Workflow(name="w", edges=[("START", step("log", "log", 1), question("ask"), step("pay", "pay", 1))])
    await record(sqlite_url, old, "go")
    new = Workflow(name="w", edges=[("START", question("ask"), step("pay", "pay", 1))])
    report = await check_resume(new, sqlite_url, timeout=10)
    assert (found(report)[0], "divergence" in report.groups[0].example.details[0]) == (Verdict.FAILS, True)


async def test_a_new_node_that_chooses_the_way_is_not_judged(sqlite_url):
    await record(sqlite_url, nested(), "go")
    [(_, first, *rest)] = nested().edges
    screen = step("screen", "screen", lambda: Event(route="ok"))
    new = Workflow(name="w", edges=[("START", screen), (screen, {"ok": first}), (first, *rest)])
    assert found(await check_resume(new, sqlite_url))[0] is Verdict.NOT_JUDGED


async def test_a_node_that_left_no_event_is_named_because_adk_runs_it_again(sqlite_url):
    flow = Workflow(name="w", edges=[("START", step("mail", "mail", None), question("ask"), step("pay", "pay", 1))])
    session_id = await record(sqlite_url, flow, "go")
    assert "after running w@1/mail@1" in found(await check_resume(flow, sqlite_url))[1]
    await really(sqlite_url, flow, session_id, {"approved": True})
    assert work == ["mail", "pay"]


async def test_a_node_that_asks_and_pays_in_one_body_is_not_run(sqlite_url):
    def pay(ctx):
        if not ctx.resume_inputs:
            return RequestInput(interrupt_id="sure")
        work.append("pay")

    flow = Workflow(name="w", edges=[("START", FunctionNode(func=pay, rerun_on_resume=True))])
    await record(sqlite_url, flow, "go")
    assert found(await check_resume(flow, sqlite_url)) == (Verdict.RESUMES, "at node w@1/pay@1")


async def test_a_run_that_was_cut_off_after_a_reply_goes_on(url, service, session):
    gate = Gate()
    dying = durable(service, payment(gate))
    await crash(url, dying, await held_at(gate, dying, (await asked(dying)).reply(True)), gate)
    verdict, cause = found(await check_resume(payment(gate), url))
    assert (verdict, cause.endswith("node pay"), len(gate.keys)) == (Verdict.RESUMES, True, 1)


@pytest.mark.parametrize(
    ("added", "verdict", "cause"),
    [
        (lambda: [LlmAgent(name="plan", model=Model(), output_key="outline")], Verdict.RESUMES, "at agent write"),
        (lambda: [step("plan", "plan", 1)], Verdict.NOT_JUDGED, "'outline', which only node w@1/plan@1 can set"),
        (list, Verdict.FAILS, "'outline', which the session lacks"),
    ],
)
async def test_a_prompt_that_needs_a_new_key(sqlite_url, added, verdict, cause):
    def build(*first, prompt="Write"):
        writer = LlmAgent(name="write", model=Model(), instruction=prompt)
        return Workflow(name="w", edges=[("START", step("load", "load", 1), *first, question("ask"), writer)])

    await record(sqlite_url, build(), "go")
    judged, why = found(await check_resume(build(*added(), prompt="Use {outline}"), sqlite_url))
    assert (judged, cause in why) == (verdict, True), why


async def test_filters_that_match_no_session_are_refused(sqlite_url):
    await record(sqlite_url, refund(), "go", {"approved": True})
    assert (await check_resume(refund(), sqlite_url, app_name="shop")).ok
    with pytest.raises(InvalidInputError, match="No session matches"):
        await check_resume(refund(), sqlite_url, app_name="shpo")


async def test_the_assertion_names_the_sessions_and_leaves_them_waiting(sqlite_url):
    await record(sqlite_url, refund(), "go", {"approved": True})
    waiting = [await record(sqlite_url, refund(), "go") for _ in range(3)]
    with pytest.raises(AssertionError, match=r"Would end silently \(3\)"):
        assert_resumes(refund(route="big"), sqlite_url)
    [group] = assert_resumes(refund(), sqlite_url).groups
    assert sorted(id for _, _, id in group.sessions) == sorted(waiting)
