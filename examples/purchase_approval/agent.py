"""A purchase that waits for a manager when it is large. It calls no model: send it an amount, such as 1200."""

import re

from google.adk import Event, Workflow
from google.adk.agents.context import Context
from google.adk.events import RequestInput
from pydantic import BaseModel

APPROVAL_LIMIT = 500


class Decision(BaseModel):
    approved: bool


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
    yield RequestInput(message=f"Approve a purchase of {ctx.state['amount']:.2f}?", response_schema=Decision)


def decide(node_input: Decision) -> Event:
    announce("decide")
    return Event(output=node_input.approved, route="approved" if node_input.approved else "declined")


def pay(ctx: Context) -> dict:
    announce("pay")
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
            (decide, {"approved": pay, "declined": decline}),
        ],
    )


root_agent = purchase_workflow(pay)
