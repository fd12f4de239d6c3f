import asyncio
import os

from alembic import context

from session_store.storage import schema
from session_store.storage.connect import opened


async def run_online(url: str) -> None:
    async with opened(url, create=True) as database:
        await schema.under_schema_lock(database, lambda c: schema.run_revisions(context, database.schema, connection=c))


given = context.config.attributes
if "connection" in given:
    schema.run_revisions(context, given.get("schema"), connection=given["connection"])
else:
    asyncio.run(run_online(os.environ["SESSION_STORE_URL"]))
