"""Opens the right kind of `Database` for a URL or an engine."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from session_store.database.base import Database
from session_store.database.urls import parse_url, shown
from session_store.errors import InvalidInputError

DEFAULT_POOL_SIZE = 15
_MAX_SCHEMA_BYTES = 63


def open_database(
    db_url: str | sa.URL | None,
    db_engine: AsyncEngine | None = None,
    schema: str | None = None,
    **options: Any,
) -> Database:
    """Checks the arguments. The first connection is made on first use."""
    if (db_url is None) == (db_engine is None):
        raise InvalidInputError("Pass exactly one of db_url and db_engine.")
    if db_url is not None:
        url = parse_url(db_url)
        schema = schema or url.normalized_query.get("schema", [None])[0]
        db_engine = _create_engine(url.difference_update_query(["schema"]), options)
    if not isinstance(db_engine, AsyncEngine):
        raise InvalidInputError("db_engine must be an AsyncEngine, as create_async_engine returns.")
    schema = schema or (db_engine.get_execution_options().get("schema_translate_map") or {}).get(None)
    if schema and db_engine.name != "postgresql":
        raise InvalidInputError("schema= is for PostgreSQL. Here, name another database in the URL.")
    if schema and (not schema.isprintable() or len(schema.encode()) > _MAX_SCHEMA_BYTES):
        raise InvalidInputError(f"schema= must be printable text of at most {_MAX_SCHEMA_BYTES} bytes.")
    database = _kind(db_engine.name, db_engine.driver)(db_engine, owned=db_url is not None, schema=schema)
    database.has_default_pool = db_url is not None and not any(map(_is_about_the_pool, options))
    return database


def _is_about_the_pool(option: str) -> bool:
    return option.startswith("pool") or option in ("max_overflow", "creator", "async_creator")


@contextlib.asynccontextmanager
async def opened(url: str, *, create: bool = False) -> AsyncIterator[Database]:
    """A database for the length of one command. Without `create`, a SQLite file must exist already."""
    database = open_database(url)
    try:
        if not create and not database.exists():
            file = database.engine.url.database
            raise InvalidInputError(f"There is no SQLite file {file}. An absolute path takes four slashes.")
        yield database
    finally:
        await database.close()


def _create_engine(url: sa.URL, given: dict[str, Any]) -> AsyncEngine:
    options = {"hide_parameters": True, **given, "connect_args": dict(given.get("connect_args", {}))}
    try:
        url = _kind(url.get_backend_name(), url.get_driver_name()).configure(url, options)
        if not options.keys() & {"pool", "poolclass", "pool_size", "max_overflow"}:
            # SQLAlchemy also allows 15 by default, but closes ten of them after each use. These all stay open.
            options |= {"pool_size": DEFAULT_POOL_SIZE, "max_overflow": 0}
            options.setdefault("pool_use_lifo", True)
        return create_async_engine(url, **options)
    except ImportError as error:
        needed = "adk-session-store[mysql]" if url.get_backend_name() in ("mysql", "mariadb") else error.name
        raise InvalidInputError(
            f"The driver {url.get_driver_name()} for {shown(url)} is not installed. Install {needed}."
        ) from error
    except (TypeError, ValueError, sa.exc.SQLAlchemyError) as error:
        raise InvalidInputError(f"Cannot make an engine for {shown(url)}: {error}") from None


def _kind(backend: str, driver: str) -> type[Database]:
    if backend == "sqlite":
        from session_store.database.sqlite.file import SqliteDatabase

        return SqliteDatabase
    if backend == "postgresql":
        from session_store.database.postgresql.server import AsyncpgDatabase, PostgresDatabase

        return AsyncpgDatabase if driver == "asyncpg" else PostgresDatabase
    if backend in ("mysql", "mariadb"):
        from session_store.database.mysql.server import MySqlDatabase

        return MySqlDatabase
    raise InvalidInputError(f"{backend} is not supported. Use SQLite, PostgreSQL, MySQL or MariaDB.")
