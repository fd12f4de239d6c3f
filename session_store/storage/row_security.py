"""Finds out whether PostgreSQL's row-level security hides rows. It does so silently, so a job would seem complete."""

from collections.abc import Iterable

import sqlalchemy as sa

from session_store.database.transaction import Transaction
from session_store.errors import StoreError
from session_store.storage import tables

# The tables that hold the data of apps and users.
WITH_DATA = (tables.sessions, *tables.OF_A_SESSION, tables.user_states, tables.app_states, tables.files_to_delete)
_SEE_EVERY_ROW = "Run this as a role with BYPASSRLS, or as the tables' owner if they do not FORCE row-level security"
# A role also sees every row if it has a policy `FOR ALL USING (true)`, and no restrictive one.
_FILTERED = sa.text("""
    SELECT name FROM unnest(CAST(:names AS text[])) AS name,
         to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(name))) AS relation
    WHERE row_security_active(relation) AND (
        SELECT bool_and(polpermissive) AND bool_or(polcmd = '*' AND pg_get_expr(polqual, polrelid) = 'true')
        FROM pg_policy WHERE polrelid = relation AND EXISTS (
            SELECT FROM unnest(polroles) AS role WHERE CASE role WHEN 0 THEN true ELSE pg_has_role(role, 'USAGE') END)
    ) IS NOT TRUE ORDER BY name""")


def require_every_row(tx: Transaction, schema: str | None, among: Iterable[sa.Table], *, has_option: bool) -> None:
    """`has_option` says whether the caller can choose to work on the visible rows."""
    if tx.dialect.name != "postgresql":
        return
    if filtered := tx.rows(_FILTERED, {"schema": schema, "names": [table.name for table in among]}):
        option = ". If the rows that it sees are all that you mean, add --visible-rows-only (visible_rows_only=True)"
        raise StoreError(
            f"Row-level security may hide rows of {', '.join(row.name for row in filtered)} from this role, and they "
            f"would be left out. {_SEE_EVERY_ROW}{option if has_option else ''}."
        )
