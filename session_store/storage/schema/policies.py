"""Gives new tables the row-level security of their models. For PostgreSQL.

A policy is copied if it reads only the app, the user and the session, and all secured models have it. Any other is
written so that it lets no row through, and is named, so that an operator can write its condition.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from session_store.storage import tables
from session_store.storage.schema.models import BOOKKEEPING, Models, full_name

_KEY_COLUMNS = ("app_name", "user_id", "session_id")
_SECURED = sa.text("SELECT relforcerowsecurity FROM pg_class WHERE oid = to_regclass(:name) AND relrowsecurity")
_APPLIES = sa.text("SELECT bool_or(row_security_active(to_regclass(name))) FROM unnest(CAST(:names AS text[])) name")
_POLICIES = sa.text("""
    SELECT quote_ident(polname), polpermissive,
        CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE'
            ELSE 'ALL' END,
        (SELECT string_agg(CASE id WHEN 0 THEN 'PUBLIC' ELSE quote_ident(pg_get_userbyid(id)) END, ', ' ORDER BY id)
         FROM unnest(polroles) id),
        pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid),
        ARRAY(SELECT CAST(attname AS text) FROM pg_depend
              JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
              WHERE classid = CAST('pg_policy' AS regclass) AND objid = pg_policy.oid AND refobjid = polrelid)
    FROM pg_policy WHERE polrelid = to_regclass(:name) ORDER BY 1""")


class _Rule(NamedTuple):
    """A policy without its name."""

    permissive: bool
    command: str
    roles: str
    using: str | None
    check: str | None

    def closed(self) -> "_Rule":
        return self._replace(using=self.using and "false", check=self.check and "false")

    def creating(self, name: str, table: str) -> str:
        kind = "PERMISSIVE" if self.permissive else "RESTRICTIVE"
        clauses = [f"{word} ({text})" for word, text in (("USING", self.using), ("WITH CHECK", self.check)) if text]
        return " ".join([f"CREATE POLICY {name} ON {table} AS {kind} FOR {self.command} TO {self.roles}", *clauses])


class _Policy(NamedTuple):
    name: str
    model: str
    # As it would read on the new table.
    rule: _Rule
    fits: bool


class Protection(NamedTuple):
    statements: list[str]
    # The policies that could not be copied, as `NAME on TABLE`.
    not_copied: list[str]


WHY_NOT_COPIED = (
    "Each reads another column than app_name, user_id and session_id, differs from table to table, or lets a role "
    "insert but not update and delete."
)


def hide_rows(connection: sa.Connection, schema: str | None) -> bool:
    """Whether row-level security applies to this role on one of our tables."""
    names = [full_name(schema, name) for name in tables.metadata.tables]
    return connection.dialect.name == "postgresql" and bool(connection.scalar(_APPLIES, {"names": names}))


def any_secured(connection: sa.Connection, schema: str | None, names: Sequence[str]) -> bool:
    return connection.dialect.name == "postgresql" and any(
        connection.scalar(_SECURED, {"name": full_name(schema, name)}) is not None for name in names
    )


def protection(connection: sa.Connection, schema: str | None, models: Models) -> Protection:
    """A table that has row-level security already is left as it is."""
    statements: list[str] = []
    not_copied: set[str] = set()
    for table, its_models in models.items() if connection.dialect.name == "postgresql" else ():
        name = full_name(schema, table)
        forced = {each: connection.scalar(_SECURED, {"name": full_name(schema, each)}) for each in (table, *its_models)}
        secured = [model for model in its_models if forced[model] is not None]
        if table in BOOKKEEPING or not secured:
            continue
        if forced[table] is None:
            statements.append(f"ALTER TABLE {name} ENABLE ROW LEVEL SECURITY")
            found = [_policies_of(connection, schema, model, table, its_models) for model in secured]
            rules, closed = _combined(found)
            statements += [rule.creating(called, name) for called, rule in rules.items()]
            # No session's owner has to read the rows that an upgrade set aside, so they may stay closed.
            not_copied |= set() if table == tables.legacy_set_aside.name else closed
        if any(map(forced.get, secured)) and not forced[table]:
            statements.append(f"ALTER TABLE {name} FORCE ROW LEVEL SECURITY")
    return Protection(statements, sorted(not_copied))


def not_copyable(connection: sa.Connection, schema: str | None, secured: Sequence[str]) -> list[str]:
    """The policies of these tables that could not be copied to another table with a session's key."""
    _, closed = _combined([_policies_of(connection, schema, name, tables.journal.name, secured) for name in secured])
    return sorted(closed)


def _policies_of(
    connection: sa.Connection, schema: str | None, model: str, table: str, all_models: Sequence[str]
) -> list[_Policy]:
    shared = {name for name in _KEY_COLUMNS if name in tables.metadata.tables[table].c}
    # Inside a subquery, PostgreSQL writes the table's name before the row's own columns.
    own_column = re.compile(rf"\b{model}\.(?=({'|'.join(_KEY_COLUMNS)})\b)")
    # What is left then is a whole row, or a query of a table that is no longer the only one with such rows.
    other_use = re.compile(rf"\b({'|'.join(all_models)})\b")
    found = []
    for name, *head, using, check, columns in connection.execute(_POLICIES, {"name": full_name(schema, model)}):
        using, check = (text and own_column.sub(f"{table}.", text) for text in (using, check))
        fits = set(columns) <= shared and not other_use.search(f"{using} {check}")
        found.append(_Policy(name, model, _Rule._make([*head, using, check]), fits))
    return [policy._replace(fits=False) if _only_inserts(policy.rule, found) else policy for policy in found]


def _only_inserts(rule: _Rule, beside: list[_Policy]) -> bool:
    """A writer also updates and deletes in our tables. Without a policy for that, it would silently find no row."""
    commands = {each.rule.command for each in beside if each.rule.permissive and each.rule.roles == rule.roles}
    return rule.permissive and rule.command == "INSERT" and not ("ALL" in commands or commands >= {"UPDATE", "DELETE"})


def _combined(of_models: list[list[_Policy]]) -> tuple[dict[str, _Rule], set[str]]:
    """Rules by name that let a row through only if every model's would, and the policies that had to be closed."""
    in_all = set.intersection(*({policy.rule for policy in policies} for policies in of_models))
    rules: dict[str, _Rule] = {}
    closed = set()
    for policy in (policy for policies in of_models for policy in policies):
        rule = policy.rule
        if not policy.fits or (rule.permissive and rule not in in_all):
            rule = rule.closed()
            closed.add(f"{policy.name} on {policy.model}")
        if rule not in rules.values():
            rules[f"store_policy_{len(rules)}" if policy.name in rules else policy.name] = rule
    return rules, closed
