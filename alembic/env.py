from alembic import context

from session_store.legacy.through_alembic import run_environment

run_environment(context)
