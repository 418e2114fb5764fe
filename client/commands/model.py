"""Using a trained model."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cxrfed.client.commands.options import AsJson, DataSetOption, Device, ModelFolder, SiteArgument, StateOption
from cxrfed.client.state import StateFolder
from cxrfed.common.errors import Failure, InputError, Problems
from cxrfed.common.quick_start import load_networks
from cxrfed.common.terminal import NOT_A_DEVICE, one_line

log = logging.getLogger(__name__)
app = typer.Typer()

Thresholds = Annotated[
    str | None,
    Option(metavar="P", help="Call a film sick from this probability. For a class or finding, write NAME=0.3."),
]
IncludeTrained = Annotated[
    bool, Option("--include-trained", help="Also use patients that the model has, or may have, seen.")
]
Split = Annotated[str, Option(help="The patients to test on: auto, all, train, val or test.")]
IncludeTest = Annotated[
    bool, Option("--include-test", help="Also use test patients, whom evaluate must then leave out.")
]


@app.command()
def predict(
    model: ModelFolder,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Films, or folders of them.")],
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a CSV in place of the table.")] = None,
    heatmaps: Annotated[
        Path | None, Option(metavar="DIR", help="Write a heatmap of each film; the CSV gains its peak.")
    ] = None,
    prevalence: Annotated[
        str | None,
        Option(
            metavar="SHARES",
            help="How common each is here, as in normal=0.8,pneumonia=0.15; or the disease's share alone.",
        ),
    ] = None,
    threshold: Thresholds = None,
    state: StateOption = None,
    device: Device = "auto",
) -> None:
    """Classify films. Patients who opted out are left out."""
    load_networks()
    from cxrfed.client.inference.heatmaps import HeatmapFolder
    from cxrfed.client.inference.known_sites import with_their_films
    from cxrfed.client.inference.listing import check_csv_target, printed, written
    from cxrfed.client.inference.loading import open_model
    from cxrfed.client.inference.predict import model_identity
    from cxrfed.client.inference.predict import predict as classify
    from cxrfed.common.figures import describe_decision

    if csv:
        check_csv_target(csv, paths)
    saved = open_model(model, device)
    if prevalence is not None:
        from cxrfed.client.inference.prevalence import at_prevalence, parse_prevalence  # slow to load, as is the next

        saved = at_prevalence(saved, parse_prevalence(prevalence))
    if threshold is not None:
        from cxrfed.client.inference.targets import at_thresholds

        saved = at_thresholds(saved, threshold)
    places, record = with_their_films(paths, StateFolder(state)), saved.record
    maps = HeatmapFolder(saved, heatmaps, places) if heatmaps else None
    rows = classify(saved, places, maps, StateFolder(state))
    mapped = maps.names if maps else ()
    rows = written(rows, record.task.names, csv, mapped, model_identity(record)) if csv else printed(rows, saved.calls)
    problems, films, unfamiliar = Problems(), 0, 0
    for row in rows:
        films += bool(row.prediction)
        unfamiliar += bool(row.prediction and row.warning)
        if row.error:
            problems.lines.append(f"{row.file}: {row.error}")
    log.info(
        f"Classified {films} films, {unfamiliar} of them with a warning. {describe_decision(record)}\n{NOT_A_DEVICE}"
    )
    problems.raise_any()
    if not films:
        raise InputError(f"{', '.join(paths)}: holds no frontal chest film. Give DICOM, PNG, JPEG or TIFF files.")


@app.command()
def evaluate(
    model: ModelFolder,
    site: SiteArgument,
    as_json: AsJson = False,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Write the report here, not in the state folder.")
    ] = None,
    prevalence: Annotated[str | None, Option(metavar="SHARE", help="How common the disease is here, as in 3%.")] = None,
    against: Annotated[
        Path | None, Option(metavar="OTHER_MODEL", help="Compare the two on the same patients, in place of the report.")
    ] = None,
    split: Split = "auto",
    dataset: DataSetOption = None,
    threshold: Thresholds = None,
    state: StateOption = None,
    device: Device = "auto",
) -> None:
    """Score a model on a site's labelled films, and write a report.

    Leaves out patients that the model has seen, unless --split asks for them.
    """
    load_networks()
    from cxrfed.client.hospital import Hospital
    from cxrfed.client.inference.comparison import compare
    from cxrfed.client.inference.evaluate import evaluate_site
    from cxrfed.client.inference.loading import open_model
    from cxrfed.client.inference.prevalence import parse_one_prevalence
    from cxrfed.client.inference.site_report import check_report_path, write_site_report
    from cxrfed.client.inference.targets import at_thresholds
    from cxrfed.common.figures import print_findings, print_results
    from cxrfed.common.verdict import of_hospital, print_verdict

    if against and (report or prevalence):
        raise InputError("--against writes no report. Leave out --report and --prevalence, or run evaluate without it.")
    share = None if prevalence is None else parse_one_prevalence(prevalence)
    saved = open_model(model, device)
    if threshold is not None:
        saved = at_thresholds(saved, threshold)
    hospital, record = Hospital(StateFolder(state), site), saved.record
    if against:
        models, names = (saved, open_model(against, device)), (str(model), str(against))
        comparison = hospital.heeding_opt_outs(lambda: compare(models, names, hospital, split, dataset))
        if as_json:
            print(json.dumps(comparison.summary(), indent=2))
        else:
            comparison.print()
        log.info(NOT_A_DEVICE)
        return
    report = report or hospital.store.report_file(record.run)
    check_report_path(report)

    def test() -> dict[str, Any]:
        evaluation = evaluate_site(saved, hospital, split, dataset)
        summary = evaluation.summary(share) | {"report": str(report)}
        write_site_report(evaluation, summary, report)
        return summary

    summary = hospital.heeding_opt_outs(test)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_verdict(of_hospital(record.task, site.resolve().name, summary | {"limits": ()}))  # those were logged
        groups = [(f"{kind}: {name}", row) for kind, rows in summary["by"].items() for name, row in rows.items()]
        print_results([(site.resolve().name, summary), *groups], record.task)
        print_findings(site.resolve().name, summary, record.task)
        print(one_line(f"Report: {report}"))
    log.info(NOT_A_DEVICE)


@app.command()
def calibrate(
    model: ModelFolder,
    site: SiteArgument,
    out: Annotated[Path, Option(metavar="NEW_MODEL", help="The new model folder.")],
    sensitivity: Annotated[
        float | None, Option(metavar="X", help="Flag at least this share of the patients who have it.")
    ] = None,
    specificity: Annotated[
        float | None, Option(metavar="X", help="Pass at least this share of the patients who do not.")
    ] = None,
    flag_rate: Annotated[
        float | None, Option(metavar="X", help="Flag at most this share of all patients. Needs no labels.")
    ] = None,
    finding: Annotated[
        str | None, Option(metavar="NAME", help="A class or finding. Default: sick against healthy.")
    ] = None,
    confidence: Annotated[float, Option(help="How sure to be that the rate holds.")] = 0.9,
    include_trained: IncludeTrained = False,
    include_test: IncludeTest = False,
    dataset: DataSetOption = None,
    as_json: AsJson = False,
    state: StateOption = None,
    device: Device = "auto",
) -> None:
    """Set this hospital's own cut-off, for a rate that holds on new patients. No weight changes."""
    load_networks()
    from cxrfed.client.hospital import Hospital
    from cxrfed.client.inference.calibrate import calibrate as set_cutoff
    from cxrfed.client.inference.calibrate import describe_cutoff
    from cxrfed.client.inference.cutoffs import RatePromise
    from cxrfed.client.inference.loading import check_new_folder, open_model
    from cxrfed.common.models.folder import save_model
    from cxrfed.common.records.metadata import Rate

    rates: dict[Rate, float | None] = {"sensitivity": sensitivity, "specificity": specificity, "flag rate": flag_rate}
    promises = [RatePromise(kind, rate, confidence) for kind, rate in rates.items() if rate is not None]
    if len(promises) != 1:
        raise InputError("Give exactly one of --sensitivity, --specificity and --flag-rate, as in --sensitivity 0.9.")
    saved = open_model(model, device)
    check_new_folder(out)
    calibrated, found = set_cutoff(
        saved,
        Hospital(StateFolder(state), site),
        promises[0],
        finding,
        include_trained=include_trained,
        include_test=include_test,
        dataset=dataset,
    )
    save_model(calibrated.network, out, calibrated.record.facts, replace=False)
    lines = [json.dumps(found, indent=2)] if as_json else map(one_line, [*describe_cutoff(found), f"Wrote {out}."])
    print(*lines, sep="\n")


@app.command()
def adapt(
    model: ModelFolder,
    site: SiteArgument,
    out: Annotated[Path, Option(metavar="DIR", help="The new model folder.")] = Path("adapted-model"),
    sensitivity: Annotated[float | None, Option(help="Set the cut-off for this sensitivity, such as 0.9.")] = None,
    include_trained: IncludeTrained = False,
    include_test: IncludeTest = False,
    dataset: DataSetOption = None,
    as_json: AsJson = False,
    state: StateOption = None,
    device: Device = "auto",
) -> None:
    """Fit the last layer and threshold to this site's labels, if cross-validation shows a gain."""
    from cxrfed.client.hospital import Hospital
    from cxrfed.client.inference.adapt import adapt as fit
    from cxrfed.client.inference.loading import open_model
    from cxrfed.common.figures import with_interval
    from cxrfed.common.storage import to_plain

    saved = open_model(model, device)
    record = saved.record
    inherited = (
        record.provenance.threshold_rule
        if record.provenance and record.thresholds.keys() - record.set_locally
        else "f1"
    )
    rule = (
        sensitivity if sensitivity is not None else "f1" if isinstance(inherited, str) or inherited == 1 else inherited
    )
    found, written = fit(
        saved,
        Hospital(StateFolder(state), site),
        out,
        rule,
        include_trained=include_trained,
        include_test=include_test,
        dataset=dataset,
    )
    cutoffs = [each for each in written.cutoffs if each not in record.cutoffs] if written else []
    if as_json:
        print(json.dumps(to_plain(found) | {"kept": bool(written), "cutoffs": list(map(to_plain, cutoffs))}, indent=2))
        return
    gain = f"{found.gain.value:+.2f} ({found.gain.low:+.2f} to {found.gain.high:+.2f})"
    print(f"Cross-validated balanced accuracy on {found.films} films of {found.patients} patients:")
    print(f"{found.before:.2f} as it is, {found.after:.2f} adapted; gain {gain}.")
    if not (written and written.adaptation):
        print(f"That is no clear gain, so {'the weights stay as they are' if written else 'nothing was written'}.")
    for each in cutoffs:
        cost = f" The specificity is {with_interval(each.cost)}." if each.cost else ""
        print(f"The sensitivity for {each.finding} is set to at least {each.rate:g} on new patients.{cost}")
    if written:
        print(one_line(f"Wrote {out}."))


@app.command()
def monitor(
    folders: Annotated[
        list[Path], Argument(metavar="[MODEL] SITE", help="A model's folder, unless it is the one in use; the site.")
    ],
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write the page here, not in the state folder.")
    ] = None,
    accept: Annotated[bool, Option("--accept", help="The alarms of earlier runs are understood: end them.")] = False,
    as_json: AsJson = False,
    state: StateOption = None,
    device: Device = "auto",
) -> None:
    """Score the films that are new, and watch for change. Needs no labels, and sends nothing.

    Exits with 1 while an alarm has not been accepted.
    """
    load_networks()
    from cxrfed.client.hospital import Hospital
    from cxrfed.client.inference.in_use import model_in_use
    from cxrfed.client.inference.loading import open_model
    from cxrfed.client.inference.monitor import monitor as watch
    from cxrfed.client.inference.monitor_report import HOW_TO_ACCEPT, TITLE, describe_alarms, describe_trial, write_page
    from cxrfed.client.inference.site_report import check_report_path

    *given, site = folders
    if len(given) > 1:
        raise InputError("Give one site, after at most one model.")
    hospital = Hospital(StateFolder(state), site)
    saved = open_model(given[0] if given else model_in_use(hospital), device)
    report = report or hospital.store.report_file("monitor")
    check_report_path(report, TITLE)
    summary = watch(saved, hospital, accept=accept) | {"report": str(report)}
    write_page(summary, saved.record, site, report)
    print(*([json.dumps(summary, indent=2)] if as_json else map(one_line, describe_trial(summary))), sep="\n")
    log.info(NOT_A_DEVICE)
    if summary["alarms"]:
        raise Failure(*describe_alarms(summary), HOW_TO_ACCEPT)


@app.command()
def export(model: ModelFolder, onnx: Annotated[Path, Option(metavar="FILE", help="The file to write.")]) -> None:
    """Write a model as one ONNX file."""
    from cxrfed.client.inference.export import export_onnx
    from cxrfed.client.inference.loading import open_model

    export_onnx(open_model(model, "cpu"), onnx)
    print(one_line(f"Wrote {onnx} ({onnx.stat().st_size / 1e6:.1f} MB)."))
