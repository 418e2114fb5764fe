"""Getting a site's films ready."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cxrfed.client.commands.options import AsJson, DataSetOption, OwnKey, SiteArgument, StateOption

app = typer.Typer()


@app.command()
def check(
    site: SiteArgument,
    kit: Annotated[Path | None, Option(help="The coordinator's kit. Use its task, and test the connection.")] = None,
    as_json: AsJson = False,
    previews: Annotated[Path | None, Option(metavar="DIR", help="Save each film here, as cxrfed reads it.")] = None,
    task: Annotated[
        str | None,
        Option(metavar="NAME", help="What the study predicts: covid, tuberculosis, nih14, chexpert or a YAML file."),
    ] = None,
    classes: Annotated[str | None, Option(metavar="A,B", help="The study's classes, of which a film has one.")] = None,
    healthy: Annotated[str | None, Option(metavar="A", help="The healthy one of --classes, or `none`.")] = None,
    findings: Annotated[
        str | None, Option(metavar="A,B", help="The study's findings; a film may have several.")
    ] = None,
    dataset: DataSetOption = None,
    key: OwnKey = None,
    state: StateOption = None,
) -> None:
    """Count the films, and list each problem with its remedy. Run this first.

    Exits with 2 if there are problems, and with 1 if only the connection failed.
    """
    from cxrfed.client.nvidia import driver_problem
    from cxrfed.client.site.check import check_site
    from cxrfed.client.site.check_text import print_summary
    from cxrfed.client.site.tasks import expected_task
    from cxrfed.client.state import StateFolder
    from cxrfed.common.task.catalogue import choose_task, names_in

    if any(option is not None for option in (task, classes, healthy, findings)):
        chosen, source = choose_task(task, names_in(classes), names_in(findings), healthy), "the options"
    else:
        chosen, source = expected_task(site, StateFolder(state), kit)
    summary = check_site(site, StateFolder(state), chosen, previews, source, dataset)
    summary["warnings"] += filter(None, [driver_problem()])
    if kit:
        from cxrfed.client.transport.fleet import diagnose

        summary["connection"] = diagnose(kit, key)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary, str(site))
    if summary["problems"] or (kit and summary["connection"]["cause"] == "kit"):
        raise typer.Exit(2)
    raise typer.Exit(1 if kit and summary["connection"]["cause"] else 0)
