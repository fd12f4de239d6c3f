"""The column types and table options of the released revisions.

Revisions must mean the same for ever, so nothing here changes: a new type gets a new name.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql, postgresql

_MYSQL = ("mysql", "mariadb")
ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql").with_variant(mysql.VARBINARY(512), *_MYSQL)
TEXT = sa.Text().with_variant(mysql.LONGTEXT(), *_MYSQL)
JSON = TEXT.with_variant(postgresql.JSON(), "postgresql")
WORD = sa.String(32)
BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), *_MYSQL)


def key(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, ID, primary_key=True) for name in names]


def create_table(name: str, *columns: sa.Column[Any]) -> None:
    # MySQL commits each DDL statement, so a revision that was cut off has to be able to run again.
    options = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}
    for_mysql = {f"{dialect}_{option}": value for dialect in _MYSQL for option, value in options.items()}
    op.create_table(name, *columns, if_not_exists=True, **for_mysql)


def create_index(name: str, table: str, columns: list[str], **options: Any) -> None:
    if op.get_context().as_sql or not sa.inspect(op.get_bind()).has_index(table, name):
        op.create_index(name, table, columns, **options)
