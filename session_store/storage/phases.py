"""The phase of an upgrade from ADK's own tables, which decides whether our tables can be used by themselves."""

import enum

import sqlalchemy as sa

from session_store.database.transaction import Transaction, share_locked
from session_store.errors import UpgradeError
from session_store.storage import tables


class Phase(enum.StrEnum):
    COPYING = "copying"
    LIVE = "live"
    FINISHED = "finished"
    ROLLING_BACK = "rolling_back"
    ROLLED_BACK = "rolled_back"
    DROPPED = "dropped"


# In these phases, and in a database that has no phase, our tables hold all sessions as they are now.
SETTLED_PHASES = (Phase.FINISHED, Phase.DROPPED)

_WAY_OUT = {
    Phase.COPYING: "The upgrade from ADK's tables is not finished. Run `session-store upgrade URL`, or wait for it.",
    Phase.LIVE: "1.x still shares these sessions. Run `session-store finish URL` first.",
    Phase.ROLLING_BACK: "The sessions are moving back to ADK's tables. Deploy the old application.",
    Phase.ROLLED_BACK: "The sessions were rolled back to ADK's tables. Deploy the old application, or run "
    "`session-store upgrade URL` again.",
}
_PHASE = sa.select(tables.upgrade.c.phase)
_PHASE_LOCKED = share_locked(_PHASE)
# As `read_phase` with `hold`, and `require_settled`. A condition inside the subquery would leave its row unlocked.
IS_SETTLED = sa.func.coalesce(_PHASE_LOCKED.scalar_subquery(), sa.literal_column(f"'{Phase.DROPPED}'")).in_(
    [sa.literal_column(f"'{phase}'") for phase in SETTLED_PHASES]
)


class UnfinishedUpgradeError(UpgradeError):
    """An upgrade or a rollback is unfinished, so ADK's tables may be newer than ours. Nothing was written."""

    def __init__(self, phase: str) -> None:
        super().__init__(phase)
        self.phase = Phase(phase)

    def __str__(self) -> str:
        return _WAY_OUT[self.phase]


def read_phase(tx: Transaction, *, hold: bool = False) -> str | None:
    """With `hold`, the phase cannot change before the transaction ends."""
    row = tx.first(_PHASE_LOCKED if hold else _PHASE)
    return row.phase if row else None


def require_settled(phase: str | None) -> None:
    if phase is not None and phase not in SETTLED_PHASES:
        raise UnfinishedUpgradeError(phase)
