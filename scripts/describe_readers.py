"""Rewrites legacy/adk_tables/readers.json: since which ADK release each field of an event can be read.

Run `python -m scripts.describe_readers FOLDER`. It installs the releases of tests/releases.py under FOLDER.
"""

import json
import subprocess
import sys
import typing
from pathlib import Path

TARGET = Path(__file__).parent.parent / "session_store" / "legacy" / "adk_tables" / "readers.json"


def describe_installed():
    """For each model, what each field holds: a model's name, "bytes" or None."""
    from google.adk.events import Event
    from pydantic import BaseModel

    models = {}

    def holds(annotation):
        if annotation is bytes:
            return "bytes"
        if typing.get_origin(annotation) is dict:
            return None
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            if annotation.__name__ not in models:
                models[annotation.__name__] = fields = {}
                fields.update({name: holds(field.annotation) for name, field in annotation.model_fields.items()})
            return annotation.__name__
        return next(filter(None, map(holds, typing.get_args(annotation))), None)

    holds(Event)
    return models


def main(folder):
    from tests.releases import PERIODS, install

    merged = {}
    for release in PERIODS:
        models = json.loads(subprocess.check_output([install(release, folder), __file__]))
        for model, fields in models.items():
            for name, held in fields.items():
                merged.setdefault(model, {}).setdefault(name, [release, None])[1] = held
    lines = [f" {json.dumps(model)}: {json.dumps(fields)}" for model, fields in sorted(merged.items())]
    TARGET.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(Path(sys.argv[1]))
    else:
        print(json.dumps(describe_installed()))
