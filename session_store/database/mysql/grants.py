"""What a connection's account may do. Unlike information_schema, SHOW GRANTS includes what it has through a role."""

import re

import sqlalchemy as sa

_NAME = r"""\*|`(?:[^`]|``)+`|"(?:[^"]|"")+"|\w+"""
_GRANT = re.compile(rf"GRANT (?P<rights>.+?) ON (?P<database>{_NAME})\.(?P<table>{_NAME}) TO ")


def quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


def _unquoted(name: str) -> str:
    return name[1:-1].replace(2 * name[0], name[0]) if name[0] in '`"' else name


def _covers(pattern: str, database: str) -> bool:
    """The database name in a grant is a LIKE pattern."""
    wildcards = {"%": ".*", "_": "."}
    parts = (wildcards.get(part) or re.escape(part[-1]) for part in re.findall(r"\\?.", pattern))
    return re.fullmatch("".join(parts), database, re.IGNORECASE) is not None


class Grants:
    def __init__(self, connection: sa.Connection) -> None:
        self.database, name = connection.exec_driver_sql("SELECT DATABASE(), CURRENT_USER()").one()
        user, _, host = name.rpartition("@")
        self.account = f"{quoted(user)}@{quoted(host)}"
        lines = connection.exec_driver_sql("SHOW GRANTS").scalars()
        self._grants = [grant for line in lines if (grant := _GRANT.match(line))]

    def may(self, right: str, table: str = "*", *, on_the_server: bool = False) -> bool:
        """Without a table: on every table of the database, also on those that do not exist yet."""
        return any(
            not {right, "ALL PRIVILEGES"}.isdisjoint(grant["rights"].split(", "))
            and _unquoted(grant["table"]) in ("*", table)
            and (
                grant["database"] == "*" or (not on_the_server and _covers(_unquoted(grant["database"]), self.database))
            )
            for grant in self._grants
        )
