"""For a caller that gives Alembic a connection, in `config.attributes["connection"]`.

Revisions run on that connection. Moving ADK's tables takes many transactions and connections of its own, so for that
this finds the URL of the same database.
"""

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.urls import with_schema
from session_store.errors import InvalidInputError
from session_store.legacy.dialects import dialect_named

_NAME_THE_URL = 'Name it in config.attributes["url"] too, or run `session-store upgrade URL`. Nothing was changed.'


class LentConnection:
    def __init__(self, connection: sa.Connection, url: str | None, schema: str | None) -> None:
        """Ends the connection's transaction, whose locks the upgrade would wait for. Raises if that has written."""
        dialect, own = dialect_named(connection.dialect.name), connection.engine.url
        if dialect.has_uncommitted_writes(connection):
            raise InvalidInputError(
                "The connection that Alembic was given has uncommitted changes, and moving ADK's tables would wait "
                "for them. Commit first. Nothing was changed."
            )
        self._identity_query = dialect.identity
        self._identity = connection.execute(dialect.identity).first()
        if self._identity is None or not (url or own.database):
            raise InvalidInputError(f"Moving ADK's tables needs the URL of the database. {_NAME_THE_URL}")
        self.url = url or own.render_as_string(hide_password=False)
        if schema := schema or dialect.usual_schema(connection):
            self.url = with_schema(self.url, schema)
        # Past SQLAlchemy, so that the caller's `with engine.begin()` block can go on using the connection.
        connection.connection.commit()

    async def require_same(self, database: Database) -> None:
        found = await database.connected(lambda other: other.execute(self._identity_query).first(), Mode.STATEMENT)
        if found != self._identity:
            raise InvalidInputError(
                f"The connection that Alembic was given is to another database than {database.name}. {_NAME_THE_URL}"
            )
