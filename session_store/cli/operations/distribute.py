"""The command that shards a store on Citus."""

import asyncio

import click

from session_store.cli.options import database_url
from session_store.cli.output import say


@click.command("distribute")
@database_url
@click.option("--sql", "only_print", is_flag=True, help="Print the statements, and change nothing.")
def distribute_command(url: str, only_print: bool) -> None:
    """Shard the tables by session over a Citus cluster, with their rows.

    Writes wait until the rows are copied, and reads go on. The command can be killed and repeated.

    Example: session-store distribute postgresql://dba@coordinator/agents --sql
    """
    from session_store.database.connect import opened
    from session_store.storage.schema import revisions, sharding

    async def run() -> None:
        async with opened(url) as database:
            await sharding.require_cluster(database)
            await revisions.require_current(database)
            transactions = await sharding.steps(database)
            if only_print:
                for statements in transactions:
                    click.echo("".join(f"{statement};\n" for statement in ["BEGIN", *statements, "COMMIT"]))
                return
            database.on_blocked = lambda holders: say(f"Waiting for {'; '.join(holders)}.")
            await sharding.run(database, transactions)
            say(f"The tables in {database.name} are sharded by session. The service needs no option.")

    asyncio.run(run())
