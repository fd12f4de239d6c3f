"""Every whole program that the manual prints, as it stands there. `testing_kit.py` runs those that are tests."""

import re
from pathlib import Path

from tests.released.shell import python, release

printed = {}
for page in sorted((release() / "docs").glob("*.md")):
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)):
        if not code.startswith("# test_"):
            (folder := Path(f"{page.stem}-{number}")).mkdir()
            (folder / "example.py").write_text(code, "utf-8")
            printed[folder.name] = python("example.py", folder=folder)

assert len(printed) == 11, list(printed)
assert printed["event-schema-0"].startswith("/nodeInfo/path ")
assert "db.client.operation.duration" in printed["monitoring-0"]
