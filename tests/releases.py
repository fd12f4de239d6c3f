"""Real ADK releases, each in its own environment with the dependencies of its time."""

import subprocess
import sys

# The day after each release.
PERIODS = {
    "1.0.0": "2025-05-21",
    "1.2.1": "2025-06-05",
    "1.8.0": "2025-07-24",
    "1.14.0": "2025-09-11",
    "1.15.1": "2025-09-27",
    "1.16.0": "2025-10-10",
    "1.17.0": "2025-10-23",
    "1.19.0": "2025-11-21",
    "1.22.0": "2026-01-09",
    "1.27.1": "2026-03-14",
    "1.28.0": "2026-03-27",
    "1.40.0": "2026-12-19",
    "2.0.0": "2026-05-20",
    "2.9.0": "2026-09-11",
    "2.17.1": "2026-12-18",
}
# Early releases import some of these without declaring them.
_EXTRAS = ["deprecated", "greenlet", "sqlalchemy", "psycopg2-binary", "asyncpg", "aiosqlite", "aiomysql", "pymysql<1.2"]


def install(release, folder):
    """The Python of an environment that holds this release."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    python = folder / release / "bin" / "python"
    if not python.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, folder / release], check=True)
    period = ["--exclude-newer", PERIODS[release]]
    subprocess.run([*uv, "pip", "install", "--python", python, *period, f"google-adk=={release}", *_EXTRAS], check=True)
    return python
