"""`assert_survives_crashes` passes an app that deserves it, and fails one that does not."""

import asyncio
import dataclasses
import functools
import os
import uuid

import pytest
from google.adk.events import Event, RequestInput
from google.adk.sessions import InMemorySessionService
from google.adk.workflow import START, JoinNode, Workflow, node

from session_store import ColumnSessionService, idempotency_key
from session_store.runs.recovery.order import Order
from session_store.runs.recovery.repeats import Repeats
from session_store.runs.recovery.values import Decoder
from session_store.storage import tables
from session_store.testing import KitUsageError, assert_survives_crashes, record_effect
from tests.runs.support import Gate, asked, crash, durable, held_at, payment
from tests.servers import sql
from tests.support import KEY


def ask():
    return RequestInput(message="Pay?")


def pay(ctx):
    record_effect("charge", key=idempotency_key(ctx), amount=ctx.state.get("price"))
    return Event(output="paid", state={"user:orders": ctx.state.get("user:orders", 0) + 1})


def pay_under_a_random_key():
    record_effect("charge", key=str(uuid.uuid4()), amount=30)


def pay_without_a_key():
    record_effect("charge", amount=30)


def pay_another_amount(ctx):
    record_effect("charge", key=idempotency_key(ctx), amount=os.getpid())


def pay_another_amount_when_repeated(ctx):
    is_repeat = os.path.exists(mark := os.path.join(os.environ["MARKS"], idempotency_key(ctx)))
    os.makedirs(mark, exist_ok=True)
    record_effect("charge", key=idempotency_key(ctx), amount=80 if is_repeat else 100)


def pay_two_under_one_key(ctx):
    for payee in ("ann", "bob"):
        record_effect("charge", key=idempotency_key(ctx), payee=payee)


def decline():
    raise ValueError("declined")


def flow(*nodes):
    return Workflow(name="order", edges=[(START, *nodes)])


def of(*nodes):
    return functools.partial(flow, *nodes)


def draws_an_order_number():
    async def arrange(ctx):
        return await ctx.run_node(node(pay), str(uuid.uuid4()))

    return flow(node(arrange, rerun_on_resume=True))


FRUIT = ["apple", "cherry", "fig", "lemon", "mango", "pear", "plum"]


def goes_through_a_set():
    async def arrange(ctx):
        for fruit in set(FRUIT):
            await ctx.run_node(node(pay), fruit)

    return flow(node(arrange, rerun_on_resume=True))


def orders_what_a_join_gives():
    def order(ctx, node_input):
        record_effect("order", key=idempotency_key(ctx), lines=list(node_input))

    return flow(tuple(node(lambda: "in stock", name=fruit) for fruit in FRUIT), JoinNode(name="all"), order)


def takes_the_first_offer():
    """Bob wins the race in the first whole run, and Ann in all other processes."""

    def offer(name, is_slow):
        async def run():
            await asyncio.sleep(0.05 * is_slow)
            return name

        return node(run, name=name)

    def take(ctx, node_input):
        ctx.state["offers"] = [*ctx.state.get("offers", ()), node_input]
        record_effect("book", key=idempotency_key(ctx), offers=ctx.state["offers"])

    is_first = is_the_first_process()
    offers, taker = (offer("ann", is_first), offer("bob", not is_first)), node(take)
    return Workflow(name="order", edges=[(START, offers), *((each, taker) for each in offers)])


def is_the_first_process():
    """True only in the first process of a sweep, which makes the whole run."""
    try:
        os.mkdir(os.path.join(os.environ["MARKS"], "first"))
    except FileExistsError:
        return False
    return True


root_agent = flow(ask, pay)
ORDER = {"message": "one book", "replies": [{"ok": True}], "state": {"price": 30}}


@pytest.fixture(autouse=True)
def marks(tmp_path, monkeypatch):
    """A folder in which an agent can leave something for later processes."""
    monkeypatch.setenv("MARKS", str(tmp_path))


async def rows_of(url):
    ours = [table for table in tables.metadata.tables if not table.startswith(("store_legacy", "store_upgrade"))]
    return {table: sorted(map(repr, await sql(url, f"SELECT * FROM {table}"))) for table in ours}


async def test_a_sound_app_passes_and_other_data_stays_as_it_was(url, service):
    # Another app's run waits for recovery.
    await service.create_session(**KEY, state={"user:orders": 7, "app:open": True})
    runner = durable(service, payment(gate := Gate()))
    await crash(url, runner, await held_at(gate, runner, (await asked(runner)).reply(True)), gate)
    before = await rows_of(url)

    report = assert_survives_crashes(root_agent, url, **ORDER)

    assert (report.output, report.state) == ("paid", {"price": 30, "user:orders": 1})
    assert report.effects == [("charge", {"amount": 30})]
    assert report.steps_without_a_key == ["node order > node ask"]
    assert report.crashes == [
        "after event 1, from user, was stored",
        "after node order > node ask had ended, and before that was stored",
        "after event 2, from order@1/ask@1, was stored",
        "after event 3, from user, was stored",
        "inside the effect 'charge' of node order > node pay",
        "after node order > node pay had ended, and before that was stored",
        "after event 4, from order@1/pay@1, was stored",
    ]
    assert await rows_of(url) == before


def test_a_join_gives_its_keys_in_one_order_in_every_process(shared_sqlite_url):
    report = assert_survives_crashes(orders_what_a_join_gives, shared_sqlite_url, message="go")
    assert report.effects == [("order", {"lines": FRUIT})]


def test_a_recovery_has_another_order_of_sets_than_the_killed_process(shared_sqlite_url):
    with pytest.raises(AssertionError, match="does not fit the journal"):
        assert_survives_crashes(goes_through_a_set, shared_sqlite_url, message="go", max_points=3)


def test_recoveries_are_killed_too(shared_sqlite_url):
    open_service = functools.partial(ColumnSessionService, shared_sqlite_url)
    options = {"answer": {"ok": True}, "recovery_crashes": 2, "max_points": 3}
    assert len(assert_survives_crashes(root_agent, open_service, message="go", **options).crashes) > 3


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (
            of(pay_under_a_random_key),
            "^Killed inside the effect 'charge' of node order > node pay_under_a_random_key: "
            "the effect 'charge' of .* happened twice, under the keys .* Give it idempotency_key",
        ),
        (of(pay_without_a_key), "^Killed inside .*pay_without_a_key happened twice, and has no idempotency key"),
        (of(pay_another_amount_when_repeated), "^Killed inside .* one key twice, but arguments.amount is 80, not 100"),
        (of(pay_two_under_one_key), "^Even without a crash: .* used one key twice, but arguments.payee is 'bob'"),
        (draws_an_order_number, "^Killed .*: the recovery stopped. .* does not reach .*node arrange > call pay"),
    ],
    ids=["a key from uuid4", "no key", "another amount", "one key for two effects", "an arranger that draws a number"],
)
def test_an_app_that_does_not_survive_fails(shared_sqlite_url, build, said):
    with pytest.raises(AssertionError, match=said):
        assert_survives_crashes(build, shared_sqlite_url, message="go", runner_options={"lease_seconds": 3})


def test_a_value_that_differs_between_whole_runs_must_be_ignored(shared_sqlite_url):
    sweep = functools.partial(assert_survives_crashes, of(pay_another_amount), shared_sqlite_url, message="go")
    with pytest.raises(KitUsageError, match=r"differ even without a crash: in the effect 'charge' .* amount is \d+"):
        sweep()
    assert sweep(ignore=["amount"]).crashes


def test_any_order_of_a_race_is_accepted(shared_sqlite_url):
    report = assert_survives_crashes(takes_the_first_offer, shared_sqlite_url, message="go", max_points=4)
    assert report.state == {"offers": ["bob", "ann"]}


def test_a_failure_must_be_expected(shared_sqlite_url):
    sweep = functools.partial(assert_survives_crashes, of(decline), shared_sqlite_url, message="go")
    with pytest.raises(KitUsageError, match="fails even without a crash: ValueError: declined"):
        sweep()
    assert len(sweep(may_fail=True).crashes) == 3


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"replies": []}, "still waits for adk_request_input"),
        ({"replies": [{}, {}]}, "there is a reply to send, but the run is not waiting"),
        ({"open_service": InMemorySessionService}, "only a ColumnSessionService recovers runs"),
        ({"open_service": "nosuchdb://ann:hunter2@localhost/db"}, "^(?!.*hunter2).*fails even without a crash"),
        ({"runner_options": {"leases": 3}}, "leases"),
        ({"ignore": "at"}, "must be a list"),
        ({"max_points": 0}, "1 or more"),
    ],
)
@pytest.mark.filterwarnings("ignore:data may be left")
def test_a_wrong_call_is_named(shared_sqlite_url, wrong, said):
    with pytest.raises(KitUsageError, match=said):
        assert_survives_crashes(root_agent, **{"open_service": shared_sqlite_url} | ORDER | wrong)


@pytest.mark.slow
def test_it_works_without_fork(shared_sqlite_url, monkeypatch):
    monkeypatch.setenv("SESSION_STORE_START_METHOD", "spawn")
    assert len(assert_survives_crashes(of(pay), shared_sqlite_url, message="go", max_points=1).crashes) == 1


# Each of these breaks recovery itself, in the processes of the sweep.


def forgetting_finished_steps():
    begin = Order.__init__
    Order.__init__ = lambda self, recorded, *rest: begin(self, dataclasses.replace(recorded, ordered=[]), *rest)
    return flow(pay)


def storing_events_again():
    begin = Repeats.__init__
    Repeats.__init__ = lambda self, lines, *rest: begin(self, [[id, "", at] for id, _, at in lines], *rest)
    return flow(pay)


def mixing_up_a_receipt():
    def issue():
        return str(uuid.uuid4())

    def mail(ctx, node_input):
        return node_input

    decode = Decoder.decode
    Decoder.decode = lambda self, data: _redrawn(decode(self, data))
    return flow(issue, mail)


def _redrawn(value):
    if isinstance(value, Event) and value.output:
        value.output = str(uuid.uuid4())
    return value


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (forgetting_finished_steps, "node pay ran again, although it had finished"),
        (storing_events_again, r"an event of user \(.*'go'.*\) should not be there"),
        (mixing_up_a_receipt, "a random id or a key in an event of order@1/.* is not shared as in a whole run"),
    ],
)
def test_a_faulty_recovery_fails(shared_sqlite_url, build, said):
    with pytest.raises(AssertionError, match=said):
        assert_survives_crashes(build, shared_sqlite_url, message="go")
