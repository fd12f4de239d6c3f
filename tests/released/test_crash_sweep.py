"""The crash sweep can fail: 0.2.0 calls runs finished whose effects or state are wrong."""

import shutil

import pytest

from tests.released import source

# Their branches do not race, which this sweep could not tell from a wrong order.
SEEDS = [16, 46, 65, 72, 111]
SWEEP = f"""
import dataclasses, os
import session_store.service
vars(session_store.service).setdefault("store_of", None)  # For the sweep's cleaning up, which is left out.
from session_store.testing.crashes.endings import differences_from
from session_store.testing.crashes.sweep import Sweep
from tests.generated import generate
from tests.generated.sweeping import conversation_for

for seed in {SEEDS}:
    sweep = Sweep(dataclasses.replace(conversation_for(generate(seed), os.environ["SWEPT_URL"]), runner_options={{}}))
    whole = sweep.run_whole().trial
    for point in sweep.points:
        trial = sweep.crash_at([point]).trial
        if trial.error or trial.stored.runs != whole.stored.runs:
            print("stopped")
        elif wrong := [each for each in differences_from(whole, trial, ()) if each.subject in ("effects", "state")]:
            print(f"wrong: seed {{seed}}, killed {{trial.crashes[0]}}: {{wrong[0].words}}")
        else:
            print("right")
"""


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.2.0", source.WORKING_TREE])
def test_the_sweep_finds_the_faults_of_recovery_without_a_journal(release, sqlite_url, tmp_path, monkeypatch):
    package = tmp_path / "session_store"
    if release == source.WORKING_TREE:
        for name in ("session_store", "alembic"):
            shutil.copytree(source.ROOT / name, tmp_path / name)
    else:
        source.extract(tmp_path, release)
        shutil.copytree(source.ROOT / "session_store/testing", package / "testing", dirs_exist_ok=True)
    (package / "testing/__init__.py").write_text("from session_store.testing.crashes.points import record_effect")
    shutil.copy(source.ROOT / "tests/released/watching.py", package / "testing/crashes")
    monkeypatch.setenv("SWEPT_URL", sqlite_url)
    print(printed := source.run(tmp_path, "-c", SWEEP))
    endings = {line.partition(":")[0] for line in printed.splitlines()}
    assert endings == {"right"} if release == source.WORKING_TREE else endings >= {"right", "wrong"}
