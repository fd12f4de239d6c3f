import functools
import os

import pytest
from google.adk import Context
from google.adk.agents import LlmAgent
from google.adk.events import Event, RequestInput
from google.adk.workflow import START, Workflow, node

from session_store import ColumnSessionService
from session_store.errors import InvalidInputError
from session_store.testing import assert_survives_restarts
from session_store.testing.restarts.agents import task_sub_agent, tool_confirmation
from session_store.testing.restarts.workflows import two_interrupts
from tests.kit import faulty

remembered = {}


def quote(currency: str):
    remembered["price"] = 30
    return Event(output=f"30 {currency}", route="ask", state={"price": 30})


def ask():
    return RequestInput(message="Pay?")


def pay(price: int, node_input: dict):
    return Event(output={"paid": price if node_input["ok"] else 0}, state={"user:orders": 1})


def pay_from_memory(node_input: dict):
    return {"paid": remembered.get("price")}


def stamp(ctx: Context):
    ctx.state["receipt"] = {"process": os.getpid(), "id": Event.new_id()}
    return "stamped"


def ending_in(last):
    return Workflow(name="order", edges=[(START, quote), (quote, {"ask": ask}), (ask, last)])


root_agent = ending_in(pay)
forgetful_agent = ending_in(node(pay_from_memory, name="pay"))
stamping_agent = ending_in(stamp)
ORDER = {"message": "one book", "replies": [{"ok": True}], "state": {"currency": "EUR"}}


def agree_to(call):
    return {"ok": call.args["message"] == "Pay?"}


@pytest.fixture
def open_service(shared_sqlite_url):
    return functools.partial(ColumnSessionService, shared_sqlite_url)


async def test_it_returns_the_restarted_run_even_inside_an_event_loop(open_service):
    run = assert_survives_restarts(root_agent, open_service, **{**ORDER, "replies": [agree_to]})
    assert run.output == {"paid": 30}
    assert run.state == {"currency": "EUR", "price": 30, "user:orders": 1}
    assert run.steps == [
        "node order@1/quote@1",
        "node order@1/ask@1",
        "tool adk_request_input",
        "node order@1/pay@1",
    ]


def test_parallel_interrupts_are_answered_in_the_order_of_their_nodes(open_service):
    run = assert_survives_restarts(two_interrupts, open_service, message="go", replies=[{"ok": True}, {"ok": False}])
    assert run.output == {"after_left": {"ok": True}, "after_right": {"ok": False}}


def test_an_app_with_a_tool_confirmation(open_service):
    run = assert_survives_restarts(tool_confirmation, open_service, message="pay", replies=[{"confirmed": True}])
    tools = [step for step in run.steps if step.startswith("tool")]
    assert tools == ["tool quote", "tool pay", "tool adk_request_confirmation"]
    assert run.output == "SAW QUOTED PAID"


def test_text_replies_are_further_messages(open_service):
    run = assert_survives_restarts(task_sub_agent, open_service, message="a flight", replies=["Oslo"])
    assert run.output == "SAW SEAT 12A"


def test_a_workflow_that_relies_on_its_process_is_caught(open_service):
    with pytest.raises(AssertionError, match=r"the final output\.paid is None, not 30"):
        assert_survives_restarts(forgetful_agent, open_service, **ORDER)


def test_a_lossy_service_is_caught_and_the_loss_is_named(shared_sqlite_url):
    lossy = functools.partial(faulty.Lossy, shared_sqlite_url, loss="actions.route")
    with pytest.raises(AssertionError, match=r"turn 2 ran .*pay@1.*Cause: actions\.route was not stored"):
        assert_survives_restarts(root_agent, lossy, **ORDER)


def test_state_must_match_but_for_random_ids_and_ignored_keys(open_service):
    with pytest.raises(AssertionError, match=r"^With restarts, state\.receipt\.process is \d+, not \d+$"):
        assert_survives_restarts(stamping_agent, open_service, **ORDER)
    run = assert_survives_restarts(stamping_agent, open_service, **ORDER, ignore=["process"])
    assert run.state["receipt"]["process"] != os.getpid()


@pytest.mark.parametrize(
    ("replies", "words"),
    [
        ([], "still waits for adk_request_input .*Pay.*add a reply"),
        ([{"ok": True}] * 2, "in turn 3 even without restarts.*not waiting"),
        ([True], "cannot send the reply True"),
        ({"ok": True}, "replies must be a list"),
        ([lambda call: {}], "rather than a lambda"),
    ],
)
def test_wrong_replies_are_explained(open_service, replies, words):
    with pytest.raises(InvalidInputError, match=words):
        assert_survives_restarts(root_agent, open_service, **{**ORDER, "replies": replies})


def test_an_agent_that_no_module_holds_is_explained(open_service):
    with pytest.raises(InvalidInputError, match="keep it in a module's global"):
        assert_survives_restarts(LlmAgent(name="local"), open_service, message="hello")
