"""Gives new tables the owner and the grants of an existing one, so that a running application can use them at once.

For PostgreSQL. On MySQL, rights are usually granted on a whole database.
"""

from collections.abc import Sequence

import sqlalchemy as sa

_GRANTS = sa.text("""
    SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE quote_ident(pg_get_userbyid(grantee)) END AS role,
           string_agg(DISTINCT privilege_type, ', ') AS rights
    FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
    WHERE pg_class.oid = to_regclass(:model) AND pg_get_userbyid(grantee) <> current_user
      AND privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')
    GROUP BY 1 ORDER BY 1""")
_OTHER_OWNER = sa.text("""
    SELECT quote_ident(pg_get_userbyid(relowner)) FROM pg_class
    WHERE oid = to_regclass(:model) AND pg_get_userbyid(relowner) <> current_user AND pg_has_role(relowner, 'USAGE')
      AND (has_schema_privilege(relowner, relnamespace, 'CREATE') OR current_setting('is_superuser') = 'on')""")


def owner_to_give(connection: sa.Connection, model: str) -> str | None:
    """The quoted owner of the table `model`, if that is another role and we may give objects to it."""
    owner: str | None = connection.scalar(_OTHER_OWNER, {"model": model})
    return owner


def statements(connection: sa.Connection, prefix: str, model: str, new_tables: Sequence[str]) -> list[str]:
    if connection.dialect.name != "postgresql" or not new_tables:
        return []
    names = [prefix + table for table in new_tables]
    grants = connection.execute(_GRANTS, {"model": prefix + model})
    granting = [f"GRANT {row.rights} ON {', '.join(names)} TO {row.role}" for row in grants]
    owner = owner_to_give(connection, prefix + model)
    return granting + [f"ALTER TABLE {name} OWNER TO {owner}" for name in names if owner]
