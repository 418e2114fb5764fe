"""Taking labels from radiology reports."""

import importlib.util
import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cxrfed.common.errors import InputError
from cxrfed.common.terminal import one_line, print_table

app = typer.Typer()
log = logging.getLogger(__name__)


@app.command()
def read_reports(
    sheet: Annotated[Path, Argument(metavar="SHEET", help="A CSV or .xlsx file of reports.")],
    text: Annotated[str, Option(metavar="COLUMN,COLUMN", help="The columns that hold the report's text.")],
    csv: Annotated[Path, Option(metavar="OUT", help="The sheet of findings to write.")],
    findings: Annotated[
        str | None,
        Option(metavar="A,B", help="What to look for, such as effusion,cardiomegaly. Default: all findings of --task."),
    ] = None,
    task: Annotated[
        str | None, Option(metavar="NAME|FILE", help="A task such as nih14, or a YAML file with your own phrases.")
    ] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="The sheet's text encoding, such as cp1250.")] = None,
    allow_unread: Annotated[
        bool, Option("--allow-unread", help="Write the result even if many reports cannot be read.")
    ] = False,
) -> None:
    """Turn English report text into a sheet of findings: 1 present, 0 absent, -1 uncertain."""
    if not all(map(importlib.util.find_spec, ("ftfy", "hl7", "py3langid", "spellchecker", "striprtf"))):
        raise InputError("read-reports: is not installed. Install cxrfed with its [reports] extra.")
    from cxrfed.client.labels.report_cues import ABSENT, PRESENT, UNCERTAIN
    from cxrfed.client.labels.report_phrases import load_findings
    from cxrfed.client.labels.report_sheet import label_sheet
    from cxrfed.common.task.catalogue import names_in

    try:
        "a".encode(encoding or "utf-8")
    except LookupError:
        raise InputError(f"--encoding: {encoding} is unknown. Give a name such as utf-8 or cp1250.") from None
    wanted = load_findings(names_in(findings), task)
    summary = label_sheet(sheet, names_in(text) or [], wanted, csv, encoding, allow_unread=allow_unread)
    counts = [
        [each.name, *(summary.marks[each.name, mark] for mark in (PRESENT, ABSENT, UNCERTAIN))] for each in wanted
    ]
    print_table(["finding", "present", "absent", "uncertain"], counts)
    for cause in summary.causes():
        log.warning(f"warning: not read, and marked -1: {cause}.")
    if summary.rows > summary.reports:
        print(
            f"Rows of the same film were read together, as {summary.reports:,} reports. Each row has its report's "
            "marks, so put `several_rows_per_film: true` in site.yaml."
        )
    print(f"Wrote {summary.rows:,} rows to {one_line(str(csv))}. Ask a radiologist to check a sample of them.")
