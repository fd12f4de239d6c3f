import json
import tempfile

import click

from session_store.cli.output import say, say_table
from session_store.errors import StoreError
from session_store.terminal import as_time


@click.command("demo")
@click.argument("url", required=False)
def demo_command(url: str | None) -> None:
    """Run a workflow, kill its process at an approval and again during a payment, and finish it in another.

    Without a URL it uses a temporary SQLite file, whatever SESSION_STORE_URL says. With one, its session stays
    in that database. It needs no API key.

    Example: session-store demo postgresql://localhost/scratch
    """
    from session_store.cli.demo_workflow import EXPECTED_NODES, run_demo

    with tempfile.TemporaryDirectory() as folder:
        result = run_demo(url or f"sqlite:///{folder}/demo.db", say)
    say()
    say(f"store_events, for {result.key}:")
    say_table(
        ["seq", "author", "node_path", "route", "output"],
        [[seq, row.author, row.node_path, row.route, row.output] for seq, row in result.events],
    )
    say()
    if result.nodes_run != EXPECTED_NODES:
        raise StoreError(f"The nodes ran as {result.nodes_run}. Each of {EXPECTED_NODES} should have run once.")
    if len(result.charges) != 2:
        raise StoreError(
            f"The payment was requested {len(result.charges)} times. Expected once before the kill, and once after."
        )
    say("Finished after two kills, and every node ran once, except the cut-off pay: it ran again, and paid once.")
    say()
    say("The record of decisions:")
    say_table(
        ["at", "by", "question", "answer", "outcome"],
        [
            [as_time(d.answer_time or 0), d.answered_by, d.message, json.dumps(d.answer), d.outcome]
            for d in result.decisions
        ],
    )
