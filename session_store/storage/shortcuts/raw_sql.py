"""What the hand-written PostgreSQL statements share. Each does the work of a transaction in one round trip."""

import operator
import re

# Stands for the schema until the parameters are numbered, because its name may hold a dollar sign.
SCHEMA = "{schema}"
THIS_SESSION = "app_name = $app AND user_id = $user AND id = $session"
OF_THIS_SESSION = "app_name = $app AND user_id = $user AND session_id = $session"


class RawSql:
    """A statement that was written with `$name` for its parameters."""

    def __init__(self, text: str, prefix: str) -> None:
        names = list(dict.fromkeys(re.findall(r"\$(\w+)", text)))
        self.text = re.sub(r"\$(\w+)", lambda found: f"${names.index(found[1]) + 1}", text).replace(SCHEMA, prefix)
        self.arguments = operator.itemgetter(*names)


def may_write(key_id: str | None) -> str:
    """The condition for writing values with this encryption key, or as clear text."""
    if key_id:
        key_is_allowed = f"EXISTS (SELECT FROM {SCHEMA}store_keys WHERE id = '{key_id}' AND retired = 0)"
    else:
        key_is_allowed = f"NOT EXISTS (SELECT FROM {SCHEMA}store_keys)"
    return f"current_setting('transaction_isolation') = 'read committed' AND {key_is_allowed}"
