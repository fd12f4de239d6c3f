import asyncio

from google.adk import Event, Workflow
from google.adk.events import RequestInput

from session_store.operations import list_interrupts


def invoices(paid, amounts=(20, 9000), fails=()):
    """Asks for each invoice in turn, under one id. Paying raises while `fails` holds anything."""

    def ask(ctx):
        amount = amounts[ctx.state.get("done", 0)]
        yield RequestInput(interrupt_id="approve", message=f"Pay {amount}?", payload=amount, response_schema=bool)

    def pay(ctx, node_input: bool):
        if fails:
            raise fails.pop()
        done = ctx.state.get("done", 0)
        paid.extend([amounts[done]] * node_input)
        return Event(output=node_input, state={"done": done + 1}, route="more" if done + 1 < len(amounts) else "done")

    def end():
        return "done"

    return Workflow(name="invoices", edges=[("START", ask, pay), (pay, {"more": ask, "done": end})])


async def waiting(service, **filters):
    return (await list_interrupts(service, **filters)).items


async def record(service, *fields, **filters):
    found = await waiting(service, answered=True, **filters)
    return [tuple(getattr(each, field) for field in fields) for each in found] if fields else found


async def until(condition):
    async with asyncio.timeout(60):
        while not (result := await condition()):
            await asyncio.sleep(0.02)
    return result
