"""Gives new tables the owner and the grants of their models: no more, and enough for a running application.

For PostgreSQL. On MySQL, rights are usually granted on a whole database.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from session_store.storage.schema.models import Models, full_name

RIGHTS = ("SELECT", "INSERT", "UPDATE", "DELETE")
_ROLE = "CASE grantee WHEN 0 THEN 'PUBLIC' ELSE quote_ident(pg_get_userbyid(grantee)) END"
# For each role with a grant on one of the models: what it may do there, also as a member of another role.
_GRANTS = sa.text(f"""
    WITH models AS (SELECT name, to_regclass(name) AS id FROM unnest(CAST(:models AS text[])) name)
    SELECT {_ROLE} AS role, name, privilege
    FROM models, unnest(CAST(:rights AS text[])) privilege, (
        SELECT DISTINCT grantee FROM models JOIN pg_class ON pg_class.oid = id,
            aclexplode(coalesce(relacl, acldefault('r', relowner)))) grantees
    WHERE pg_get_userbyid(grantee) <> current_user AND CASE grantee
        WHEN 0 THEN has_table_privilege('public', id, privilege) ELSE has_table_privilege(grantee, id, privilege) END
    ORDER BY 1""")
# The roles to which ALTER DEFAULT PRIVILEGES opens each table that we create beside the model.
_BY_DEFAULT = sa.text(f"""
    SELECT DISTINCT {_ROLE} FROM pg_default_acl, aclexplode(defaclacl)
    WHERE defaclobjtype = 'r' AND pg_get_userbyid(defaclrole) = current_user AND grantee <> defaclrole
      AND defaclnamespace IN (0, (SELECT relnamespace FROM pg_class WHERE oid = to_regclass(:model)))
    ORDER BY 1""")
_IS_OURS = sa.text("SELECT pg_get_userbyid(relowner) = current_user FROM pg_class WHERE oid = to_regclass(:model)")
_OTHER_OWNER = sa.text("""
    SELECT quote_ident(pg_get_userbyid(relowner)) FROM pg_class
    WHERE oid = to_regclass(:model) AND pg_get_userbyid(relowner) <> current_user AND pg_has_role(relowner, 'USAGE')
      AND (has_schema_privilege(relowner, relnamespace, 'CREATE') OR current_setting('is_superuser') = 'on')""")


def owner_to_give(connection: sa.Connection, model: str) -> str | None:
    """The quoted owner of the table `model`, if that is another role and we may give objects to it."""
    owner: str | None = connection.scalar(_OTHER_OWNER, {"model": model})
    return owner


def can_keep_owner(connection: sa.Connection, model: str) -> bool:
    """Whether tables that this role creates can belong to the owner of `model`."""
    return bool(connection.scalar(_IS_OURS, {"model": model}) or owner_to_give(connection, model))


def statements(connection: sa.Connection, schema: str | None, models: Models, sessions: str) -> list[str]:
    """`sessions` is the existing table of sessions, whose owner the new tables get."""
    if connection.dialect.name != "postgresql" or not models:
        return []
    new = {full_name(schema, name): [full_name(schema, each) for each in its] for name, its in models.items()}
    sessions = full_name(schema, sessions)
    held: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    every_model = sorted({sessions}.union(*new.values()))
    for row in connection.execute(_GRANTS, {"models": every_model, "rights": list(RIGHTS)}):
        held[row.role][row.name].add(row.privilege)
    to_grant: dict[tuple[str, str], list[str]] = defaultdict(list)
    for role, on in held.items():
        for name, its_models in new.items():
            if granted := _in_common([on[model] for model in its_models], on[sessions]):
                to_grant[role, granted].append(name)
    by_default = connection.scalars(_BY_DEFAULT, {"model": sessions})
    owner = owner_to_give(connection, sessions)
    return [
        *(f"REVOKE ALL ON {', '.join(new)} FROM {role}" for role in by_default),
        *(f"GRANT {granted} ON {', '.join(names)} TO {role}" for (role, granted), names in to_grant.items()),
        *(f"ALTER TABLE {name} OWNER TO {owner}" for name in new if owner),
    ]


def _in_common(on_models: Sequence[set[str]], on_sessions: set[str]) -> str:
    common = set.intersection(*on_models)
    # An application may never have needed to update or delete ADK's events. In our tables it must, if it does sessions.
    if common >= {"SELECT", "INSERT"}:
        common |= on_sessions
    return ", ".join(right for right in RIGHTS if right in common)


def run(connection: sa.Connection, statements: Iterable[str]) -> None:
    for statement in statements:
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
