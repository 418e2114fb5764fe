"""Taking a site's films from its PACS."""

import json
from typing import Annotated

import typer
from typer import Option

from cxrfed.client.commands.options import AsJson, SiteArgument, StateOption
from cxrfed.common.errors import InputError

app = typer.Typer()


@app.command()
def pull(
    site: SiteArgument,
    dry_run: Annotated[bool, Option("--dry-run", help="Search and count, but fetch nothing.")] = False,
    erase: Annotated[bool, Option("--erase", help="Erase the films pulled for this site. Fetch nothing.")] = False,
    as_json: AsJson = False,
    state: StateOption = None,
) -> None:
    """Fetch the films in your sheet of labels from the PACS, the hospital's image archive.

    Name the PACS in site.yaml first. This only reads from the PACS, and fetches only what is new.
    Exits with 1 if anything failed.
    """
    from cxrfed.client.hospital import Hospital
    from cxrfed.client.pacs import pull as pulling
    from cxrfed.client.state import StateFolder

    if erase and dry_run:
        raise InputError("--erase and --dry-run cannot be combined. Give one of them.")
    hospital = Hospital(StateFolder(state), site)
    if erase:
        erased = pulling.erase_pulled(hospital)
        print(json.dumps({"erased": erased}) if as_json else f"Erased {erased:,} pulled films and their cached copies.")
        return
    summary = pulling.pull(hospital, dry_run=dry_run)
    print(json.dumps(summary.as_json(), indent=2) if as_json else "\n".join(summary.lines()))
    raise typer.Exit(1 if summary.failures else 0)
