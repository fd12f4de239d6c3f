"""The option that names an ADK artifact service."""

import os
from typing import Any
from urllib.parse import urlparse

import click


def _service(context: click.Context, parameter: click.Parameter, uri: str | None) -> Any:
    """Refuses what ADK would turn into a new, empty service, in which a deletion would seem to succeed."""
    if uri is None:
        return None
    from urllib.request import url2pathname

    from google.adk.cli.service_registry import get_service_registry

    try:
        parts = urlparse(uri)
    except ValueError:
        parts = urlparse("")
    if parts.scheme == "memory":
        raise click.BadParameter("files in another process's memory are out of reach. Call the function there.")
    is_local = parts.netloc in ("", "localhost")
    if parts.scheme == "file" and not (is_local and os.path.isdir(url2pathname(parts.path))):
        raise click.BadParameter("there is no such folder. Write file:// and then its absolute path.")
    try:
        service = parts.scheme and get_service_registry().create_artifact_service(uri, agents_dir=os.getcwd())
    except Exception as error:  # Its message may quote the URI, and with it a password.
        remedy = "Install its client library." if isinstance(error, ImportError) else "Check the URI and credentials."
        raise click.BadParameter(f"ADK cannot open it ({type(error).__name__}). {remedy}") from None
    if not service:
        raise click.BadParameter("write gs://BUCKET or file:///FOLDER.")
    return service


artifact_service_option = click.option(
    "--artifact-service-uri",
    "--artifact_service_uri",
    "artifact_service",
    metavar="URI",
    callback=_service,
    help="Delete the files in this artifact service too: gs://BUCKET or file:///FOLDER, as for `adk web`.",
)
