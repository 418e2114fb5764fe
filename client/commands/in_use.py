"""The model that a site has in use: choosing it, and checking the labels against it."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from cxrfed.client.commands.model import IncludeTrained, Split
from cxrfed.client.commands.options import AsJson, DataSetOption, Device, SiteArgument, StateOption
from cxrfed.client.state import StateFolder
from cxrfed.common.errors import Failure, InputError
from cxrfed.common.quick_start import load_networks
from cxrfed.common.terminal import NOT_A_DEVICE, one_line, print_table

if TYPE_CHECKING:
    from cxrfed.client.inference.switching import Candidate

log = logging.getLogger(__name__)
app = typer.Typer()

_SHOWN = 20


def _print_candidate(candidate: "Candidate") -> None:
    from cxrfed.client.inference.calibrate import describe_cutoff

    if candidate.comparison:
        candidate.comparison.print()
    for line in (*candidate.notes, *(line for found in candidate.cutoffs for line in describe_cutoff(found))):
        print(one_line(line))


def _print_models(summary: dict[str, Any]) -> None:
    if not (now := summary["in_use"]):
        print("No model is in use. Choose one with `flwr-client use SITE MODEL`.")
        return
    print(one_line(f"In use: the model of run {now['run']}, in {now['folder']}"))
    rows = (
        [
            each["time"],
            "went back to" if each["back"] else "switched to",
            each["run"] or "a missing model",
            each["sha256"][:12],
            tuple("{finding}: {kind} {rate:g}".format_map(cutoff) for cutoff in each["cutoffs"]),
        ]
        for each in reversed(summary["history"])
    )
    print_table(["time", "", "run", "weights", "own cut-offs"], rows)


@app.command()
def use(
    site: SiteArgument,
    model: Annotated[Path | None, Argument(metavar="[MODEL]", help="The folder of the model to put in use.")] = None,
    back: Annotated[bool, Option("--back", help="Return to the model that was in use before.")] = False,
    force: Annotated[
        bool, Option("--force", help="Switch even if it is worse, or if a comparison or cut-off fails.")
    ] = False,
    include_trained: IncludeTrained = False,
    split: Split = "auto",
    dataset: DataSetOption = None,
    as_json: AsJson = False,
    state: StateOption = None,
    device: Device = "auto",
) -> None:
    """Put a model in use at a site, with this hospital's cut-offs, unless it is clearly worse.

    With neither MODEL nor --back, shows the model in use and the earlier ones.
    """
    from cxrfed.client.hospital import Hospital
    from cxrfed.client.inference.in_use import ModelsInUse

    if model and back:
        raise InputError("Give either MODEL or --back.")
    hospital = Hospital(StateFolder(state), site)
    models, refusal = ModelsInUse(hospital), None
    found: dict[str, Any] = {"switched": back, "comparison": None, "cutoffs": [], "notes": []}
    if model or back:
        load_networks()
        hospital.note_folder()
    if back:
        models.go_back()
    if model:
        from cxrfed.client.inference.switching import Patients, examine, put_in_use

        patients = Patients(split, dataset, include_trained)
        candidate = hospital.heeding_opt_outs(lambda: examine(model, hospital, patients, device))
        problems = candidate.problems.lines
        if candidate.is_in_use:
            candidate.notes.append("That model is in use already.")
        elif force or not (candidate.is_worse or problems):
            put_in_use(candidate, hospital)
            found["switched"] = True
            candidate.notes += problems
        else:
            why = "is clearly worse here, so it was" if candidate.is_worse else "was"
            refusal = (Failure if candidate.is_worse else InputError)(
                *problems, f"{model}: {why} not put in use. Add --force to use it all the same."
            )
        comparison = candidate.comparison and candidate.comparison.summary()
        found |= {"comparison": comparison, "cutoffs": candidate.cutoffs, "notes": candidate.notes}
        if not as_json:
            _print_candidate(candidate)
    if as_json:
        print(json.dumps(models.summary() | found, indent=2))
    elif not refusal:
        _print_models(models.summary())
    if refusal:
        raise refusal
    if found["switched"]:
        log.info(NOT_A_DEVICE)


@app.command()
def review(
    site: SiteArgument,
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Write the whole list, with an empty column for the right label.")
    ] = None,
    model: Annotated[Path | None, Option(metavar="DIR", help="Another model than the one in use.")] = None,
    dataset: DataSetOption = None,
    state: StateOption = None,
    device: Device = "auto",
) -> None:
    """List the films on which the model in use and the label disagree most, for a radiologist to look at."""
    load_networks()
    from cxrfed.client.hospital import Hospital
    from cxrfed.client.inference import review as reviewing
    from cxrfed.client.inference.in_use import model_in_use
    from cxrfed.client.inference.loading import open_model

    hospital = Hospital(StateFolder(state), site)
    encoding = hospital.site_file().encoding
    if csv:
        reviewing.check_review_path(csv, encoding)
    saved = open_model(model or model_in_use(hospital), device)

    def work() -> reviewing.Review:
        found = reviewing.review(saved, hospital, dataset)
        if csv:
            reviewing.write_review(found.rows, csv, encoding)
        return found

    found = hospital.heeding_opt_outs(work)
    if found.rows and not csv:
        rows = ([each.doubted, f"{each.probability:.3f}", each.prediction, each.file] for each in found.rows[:_SHOWN])
        print_table(["label", "its probability", "prediction", "file"], rows)
    last = (
        f"Wrote {csv}. Have its column `label` filled in, and name it as `corrections:` in site.yaml."
        if csv
        else "--csv FILE writes the whole list, for a radiologist to fill in."
    )
    print(*map(one_line, [*found.notes, last]), sep="\n")
    log.info(NOT_A_DEVICE)
