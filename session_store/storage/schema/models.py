"""Says which existing tables a new table takes after: those that held the same kind of data until now.

A new table is open to a role only as far as all of its models are. The rules go by columns, so they also hold for the
tables of later Alembic revisions.
"""

from collections.abc import Iterable, Mapping, Sequence

from session_store.storage import tables

# The models of each new table, by name.
Models = Mapping[str, Sequence[str]]
# They hold no user's data, so they need no policy.
BOOKKEEPING = (tables.VERSION_TABLE, tables.upgrade.name, tables.keys.name, tables.revisions.name)
_ADKS_COUNTERPARTS = {
    tables.sessions.name: "sessions",
    tables.session_states.name: "sessions",
    tables.events.name: "events",
    tables.user_states.name: "user_states",
    tables.app_states.name: "app_states",
}


def _models_of(name: str, of_sessions: list[str], of_users: str, of_apps: str) -> list[str]:
    if name in BOOKKEEPING:
        return of_sessions[:1]
    columns = tables.metadata.tables[name].c
    if "session_id" in columns:
        return of_sessions
    return [*of_sessions, of_users] if "user_id" in columns else [*of_sessions, of_users, of_apps]


def among_ours(new: Iterable[str], missing: Sequence[str]) -> Models:
    """For the tables that a migration adds to a store, which lacked the `missing` ones."""
    of_sessions = [table.name for table in (tables.sessions, *tables.OF_A_SESSION) if table.name not in missing]
    return {name: _models_of(name, of_sessions, tables.user_states.name, tables.app_states.name) for name in new}


def among_adks(new: Iterable[str]) -> Models:
    return {
        name: [_ADKS_COUNTERPARTS[name]]
        if name in _ADKS_COUNTERPARTS
        else _models_of(name, ["sessions", "events"], "user_states", "app_states")
        for name in new
    }


def full_name(schema: str | None, table: str) -> str:
    """Not with `Database.prefix`, in which a percent sign is doubled for some drivers."""
    return ('"' + schema.replace('"', '""') + '".' if schema else "") + table
