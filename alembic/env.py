from alembic import context

from session_store.storage.schema.revisions import run_revisions

given = context.config.attributes
if "connection" in given and given.get("from_session_store"):
    # The service or a command is creating the store's tables on its own connection. ADK's tables play no part.
    run_revisions(context, given.get("schema"), connection=given["connection"])
else:
    from session_store.legacy.commands.through_alembic import run_environment

    run_environment(context)
