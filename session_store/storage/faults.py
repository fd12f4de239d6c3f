"""What `doctor` finds wrong with a store."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Fault:
    """Something that is wrong with a store. It names rows by their keys, and quotes no stored value.

    Attributes:
        code: Its kind, such as `missing-events`.
        severity: `damage` is wrong data. A `blocker` stops a check, a run or the next migration. A `warning` is
            neither, or was accepted.
        message: What was found.
        remedy: What to do about it.
        app_name: The app that it is in, if it is in one.
        user_id: The user, likewise.
        session_id: The session, likewise.
    """

    code: str
    severity: Literal["damage", "blocker", "warning"]
    message: str
    remedy: str
    app_name: str | None = None
    user_id: str | None = None
    session_id: str | None = None

    def __str__(self) -> str:
        parts = {"app": self.app_name, "user": self.user_id, "session": self.session_id}
        owner = ", ".join(f"{name} {value!r}" for name, value in parts.items() if value is not None)
        place = f" in {owner}" if owner else ""
        return f"{self.severity.capitalize()} [{self.code}]{place}: {self.message} Remedy: {self.remedy}"
