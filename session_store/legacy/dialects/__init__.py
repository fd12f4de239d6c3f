"""How ADK's tables differ from one database to the next. No other part of `legacy` asks which database it has."""

from session_store.legacy.dialects.base import Dialect
from session_store.legacy.dialects.mysql import MySql
from session_store.legacy.dialects.postgresql import Postgres
from session_store.legacy.dialects.sqlite import Sqlite

__all__ = ["Dialect", "dialect_named"]

_BY_NAME = {"sqlite": Sqlite(), "postgresql": Postgres(), "mysql": MySql(), "mariadb": MySql()}


def dialect_named(name: str) -> Dialect:
    """`name` is SQLAlchemy's."""
    return _BY_NAME[name]
