"""A purchase that waits for a manager when it is large, and then for a director if the manager is silent.

It calls no model: send it an amount, such as 1200.
"""

import re

from google.adk import Event, Workflow
from google.adk.agents.context import Context
from google.adk.events import RequestInput
from pydantic import BaseModel

from session_store import Deadline, idempotency_key

APPROVAL_LIMIT = 500
TWO_DAYS = 2 * 24 * 3600


class Decision(BaseModel):
    approved: bool
    escalate: bool | None = None


def announce(node: str) -> None:
    """Stands for a side effect, which must not happen twice."""
    print(f"ran {node}", flush=True)


def check_amount(node_input: str) -> Event:
    announce("check_amount")
    number = re.search(r"\d[\d,]*(\.\d+)?", node_input)
    if number is None:
        return Event(message="Send an amount, such as 1200.", route="unclear")
    amount = float(number[0].replace(",", ""))
    route = "large" if amount > APPROVAL_LIMIT else "small"
    return Event(output={"amount": amount}, route=route, state={"amount": amount})


def ask_manager(ctx: Context):
    announce("ask_manager")
    yield question_for("manager", ctx.state["amount"])


def ask_director(ctx: Context):
    announce("ask_director")
    yield question_for("director", ctx.state["amount"])


def question_for(role: str, amount: float) -> RequestInput:
    payload = {"role": role, "amount": amount}
    return RequestInput(message=f"Approve a purchase of {amount:.2f}?", payload=payload, response_schema=Decision)


async def on_interrupt(question, seconds: float = TWO_DAYS) -> Deadline:
    """For `DurableRunner`. A silent manager passes the question on, and a silent director declines."""
    role = question.payload["role"]
    print(f"told the {role}: {question.message}", flush=True)
    return Deadline(seconds=seconds, answer={"approved": False, "escalate": role == "manager"})


def decide(node_input: Decision) -> Event:
    announce("decide")
    if node_input.escalate:
        return Event(route="escalated")
    return Event(output=node_input.approved, route="approved" if node_input.approved else "declined")


def charge(amount: float, key: str) -> None:
    """Stands for a payment provider, which carries out each key once."""
    announce("pay")


def pay(ctx: Context) -> dict:
    charge(ctx.state["amount"], key=idempotency_key(ctx))
    return {"paid": ctx.state["amount"]}


def decline() -> dict:
    announce("decline")
    return {"paid": 0}


def purchase_workflow(pay) -> Workflow:
    return Workflow(
        name="purchase_approval",
        edges=[
            ("START", check_amount),
            (check_amount, {"large": ask_manager, "small": pay, "unclear": decline}),
            (ask_manager, decide),
            (decide, {"approved": pay, "declined": decline, "escalated": ask_director}),
            (ask_director, decide),
        ],
    )


root_agent = purchase_workflow(pay)
