from alembic import context

from session_store.storage.schema.revisions import run_revisions

given = context.config.attributes
if "connection" in given:
    # The service sets up its own tables, which needs nothing of `legacy`.
    run_revisions(context, given.get("schema"), connection=given["connection"])
else:
    from session_store.legacy.steps.through_alembic import run_environment

    run_environment(context)
