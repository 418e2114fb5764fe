"""Getting a site's films ready."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cxrfed.client.commands.options import AsJson, OwnKey, SiteFolder, StateFolder

app = typer.Typer()


@app.command()
def check(
    site: SiteFolder,
    kit: Annotated[Path | None, Option(help="Also test the connection to the coordinator.")] = None,
    as_json: AsJson = False,
    previews: Annotated[Path | None, Option(metavar="DIR", help="Write each film as it was decoded.")] = None,
    classes: Annotated[str, Option(help="The federation's classes.")] = "normal,pneumonia,covid-19",
    key: OwnKey = None,
    state: StateFolder = None,
) -> None:
    """Count the films, and list everything that is wrong with them."""
    from cxrfed.client.site.check import check_site
    from cxrfed.client.site.check_text import print_summary
    from cxrfed.client.state import State

    summary = check_site(site, State(state), tuple(name.strip() for name in classes.split(",")), previews)
    if kit:
        from cxrfed.client.transport.fleet import diagnose

        summary["connection"] = diagnose(kit, key)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)
    if summary["problems"] or (kit and summary["connection"]["cause"] == "kit"):
        raise typer.Exit(2)
    raise typer.Exit(1 if kit and summary["connection"]["cause"] else 0)
