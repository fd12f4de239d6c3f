"""On generated agents, each harmful edit gives an alarm, no harmless one does, and no model, tool or node runs."""

import pytest

from session_store import adk
from tests.replay.mutating import MutationTally

pytestmark = pytest.mark.skipif(adk.RELEASE < (2, 11), reason="the earliest releases cannot run all of these shapes")


@pytest.mark.parametrize("seeds", [range(14), pytest.param(range(14, 100), marks=pytest.mark.slow)], ids=str)
async def test_edits_of_generated_agents(sqlite_url, seeds):
    tally = MutationTally()
    for seed in seeds:
        await tally.mutate(seed, sqlite_url, most_edits=2)
    assert tally.faults == []
    assert min(tally.counts["harmful"], tally.counts["harmless"]) > len(seeds)
    assert tally.counts["turns not judged"] < 0.25 * tally.counts["turns"], tally.reasons
