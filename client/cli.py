"""The `flwr-client` command. Each subcommand imports what it needs, so that --help answers at once."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from common.errors import InputError, Problems
from common.terminal import NOT_A_DEVICE, Command, printable, say

app = Command("Take part in a federation as a hospital, and use its model. Films never leave this machine.")

SiteFolder = Annotated[Path, Argument(metavar="SITE", help="The folder with the films and their labels.")]
ModelFolder = Annotated[Path, Argument(metavar="MODEL", help="The `model` folder of a run.")]
StateFolder = Annotated[Path | None, Option("--state", metavar="DIR", help="Where the cache, logs and models go.")]
OwnKey = Annotated[Path | None, Option("--key", metavar="KEY", help="Your own key, if the kit holds none.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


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
    from client.data.check import check_site, print_summary
    from client.state import State

    summary = check_site(site, State(state), tuple(name.strip() for name in classes.split(",")), previews)
    if kit:
        from client.link import diagnose

        summary["connection"] = diagnose(kit, key)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)
    if summary["problems"] or (kit and summary["connection"]["cause"] == "kit"):
        raise typer.Exit(2)
    raise typer.Exit(1 if kit and summary["connection"]["cause"] else 0)


@app.command()
def run(
    site: SiteFolder,
    kit: Annotated[Path, Option(help="The file from the coordinator.")],
    once: Annotated[bool, Option("--once", help="Exit when the run ends.")] = False,
    key: OwnKey = None,
    state: StateFolder = None,
    device: Device = "auto",
) -> None:
    """Connect to the coordinator, and take part in its runs."""
    from client.service import serve
    from client.state import State

    try:
        serve(site, kit, key, State(state), device, once=once)
    except KeyboardInterrupt:
        say("Stopped. The same command rejoins.")


@app.command()
def ledger(
    state: StateFolder = None,
    as_json: AsJson = False,
    site: Annotated[Path | None, Option(help="Use the ledger that this site's site.yaml names.")] = None,
    create: Annotated[bool, Option("--create", help="Make that ledger. Needed once.")] = False,
) -> None:
    """Show how much privacy this hospital has spent."""
    from client.privacy.account import print_account, read_account
    from client.state import State

    summary = read_account(site, State(state), create=create)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_account(summary)


@app.command()
def keygen(key: Annotated[Path, Argument(help="Where to write the private key.")]) -> None:
    """Make your own key. Send the coordinator only KEY.pub."""
    from common.kit import write_key_pair

    print(printable(f"Send {write_key_pair(key)} to the coordinator. Keep {key} here, and pass it as --key."))


@app.command()
def erase_cache(state: StateFolder = None) -> None:
    """Erase the cached pictures of all sites, and nothing else."""
    from client.state import State

    print(f"Erased {State(state).erase_cache() / 1e6:.1f} MB of cached films.")


@app.command()
def predict(
    model: ModelFolder,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Films, or folders of them.")],
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a CSV in place of the table.")] = None,
    device: Device = "auto",
) -> None:
    """Classify films."""
    from client.inference import predict as predictions
    from client.inference.loading import open_model

    network, record = open_model(model, device)
    rows = predictions.predict(network, paths)
    rows = predictions.written(rows, record.classes, csv) if csv else predictions.printed(rows, record.classes)
    problems, films = Problems(), 0
    for row in rows:
        films += bool(row.prediction)
        problems.lines += [f"{row.file}: {row.error}"] if row.error else []
    say(f"Classified {films} films. {NOT_A_DEVICE}")
    problems.raise_any()
    if not films:
        raise InputError(f"{', '.join(paths)}: holds no frontal chest film. Give DICOM, PNG, JPEG or TIFF files.")


@app.command()
def evaluate(
    model: ModelFolder,
    site: SiteFolder,
    as_json: AsJson = False,
    split: Annotated[str, Option(help="auto, all, train, val or test.")] = "auto",
    state: StateFolder = None,
    device: Device = "auto",
) -> None:
    """Score a model on a site's labelled films.

    Uses the test split if the labels name one or the site trained this model, and otherwise all films.
    """
    from client.inference.evaluate import evaluate_site
    from client.inference.loading import open_model
    from client.state import State
    from common.figures import print_results

    network, record = open_model(model, device)
    summary = evaluate_site(network, record, site, State(state), split)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_results([(site.resolve().name, summary)], record.classes)
    say(NOT_A_DEVICE)
