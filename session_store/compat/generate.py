"""Writes the published schemas from the installed ADK: `python -m session_store.compat.generate`."""

from pathlib import Path

import click

from session_store.bundled import bundled
from session_store.compat.schema.generator import generate


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path), required=False)
def main(folder: Path | None) -> None:
    """Write the schemas for the installed ADK to FOLDER, by default the repository's schemas/."""
    for name, text in generate().items():
        path = (folder or bundled("schemas")) / name
        path.write_bytes(text.encode())
        click.echo(f"Wrote {path}")


if __name__ == "__main__":
    main()
