"""Seeing and deciding what the client does."""

import datetime
import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cxrfed.client.commands.options import AsJson, StateOption
from cxrfed.client.oversight.standing import USUAL_JOBS, Standing
from cxrfed.client.state import OTHER_STATE, StateFolder
from cxrfed.common.errors import InputError
from cxrfed.common.terminal import one_line

app = typer.Typer()

StudyId = Annotated[str, Argument(metavar="ID", help="The study's id, from `flwr-client studies`.")]


@app.command()
def studies(
    study: Annotated[str | None, Argument(metavar="[ID]", help="Show all settings of this study.")] = None,
    state: StateOption = None,
    as_json: AsJson = False,
) -> None:
    """List the studies that this hospital was asked to join."""
    from cxrfed.client.oversight.studies import find_study, read_studies
    from cxrfed.client.oversight.study_listing import print_choices, print_studies, print_study

    used = StateFolder(state)
    found = [each.summary() for each in ([find_study(used, study)] if study else read_studies(used))]
    if not found and not used.ledger_note.exists():
        raise InputError(f"{used.folder.absolute()}: no client has run from this folder. {OTHER_STATE}")
    if as_json:
        print(json.dumps(found, indent=2))
    elif study:
        print_study(found[0])
        if found[0]["status"] == "waiting":
            print_choices(found[0])
    elif found:
        print_studies(found)
    else:
        print(one_line(f"No study has been offered to the client in {used.folder.absolute()}."))


@app.command()
def approve(
    study: StudyId,
    until: Annotated[
        datetime.datetime | None,
        Option(
            formats=["%Y-%m-%d"],
            metavar="DATE",
            help="Also approve the study's later jobs, up to this day, as in 2027-06-30.",
        ),
    ] = None,
    jobs: Annotated[int, Option(min=0, max=1000, help="With --until: how many later jobs at most.")] = USUAL_JOBS,
    state: StateOption = None,
) -> None:
    """Take part in a job, with exactly the settings shown."""
    from cxrfed.client.oversight.studies import record_decision
    from cxrfed.client.oversight.study_listing import print_study

    standing = Standing(until.date(), jobs) if until else None
    if standing and not standing.holds:
        raise InputError(f"--until {standing.until}: has passed. Give today or a later day.")
    record = record_decision(StateFolder(state), study, approve=True, standing=standing)
    print_study(record.summary())
    print(f"The client joins it at the next request. `flwr-client refuse {record.id}` withdraws at any time.")


@app.command()
def refuse(study: StudyId, state: StateOption = None) -> None:
    """Refuse a study, or withdraw from one."""
    from cxrfed.client.oversight.studies import record_decision

    record = record_decision(StateFolder(state), study, approve=False)
    print(f"Study {record.id}: {record.status}. The client declines its next request, and so tells the coordinator.")
    if record.status == "withdrawn":
        print(f"What has left stays in its model; `flwr-client audit {record.id}` lists that.")


@app.command()
def audit(
    study: Annotated[str | None, Argument(metavar="[ID]", help="Only this study or run.")] = None,
    expect: Annotated[
        str | None,
        Option(metavar="HASH", help="A hash that an earlier audit printed. Check that the log still holds it."),
    ] = None,
    numbers: Annotated[
        bool, Option("--numbers", help="Also show the numbers that were sent, apart from the model's weights.")
    ] = False,
    state: StateOption = None,
    as_json: AsJson = False,
) -> None:
    """Show what left this hospital, by study and round.

    Exits with 1 if the log has been changed.
    """
    from cxrfed.client.oversight.audit_report import print_audit, read_audit

    summary = read_audit(StateFolder(state), study, expect, numbers=numbers)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_audit(summary)
    raise typer.Exit(0 if summary["intact"] else 1)


@app.command()
def ledger(
    state: StateOption = None,
    as_json: AsJson = False,
    site: Annotated[Path | None, Option(help="The folder of films whose ledger to show.")] = None,
    create: Annotated[
        bool, Option("--create", help="Make the ledger that site.yaml names. Do this once, with --site.")
    ] = False,
) -> None:
    """Show the ledger: the privacy cost (epsilon) of this hospital's runs so far."""
    from cxrfed.client.oversight.account import print_account, read_account

    summary = read_account(site, StateFolder(state), create=create)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_account(summary)


@app.command()
def erase_cache(state: StateOption = None) -> None:
    """Erase the client's small copies of the films, for every site in the state folder. Your own files stay."""
    from cxrfed.client.patients.store import drop_caches

    used = StateFolder(state)
    folder = used.folder.absolute()
    if not (folder / "cache").is_dir() and not used.ledger_note.exists():
        raise InputError(f"{folder}: holds no cache, so nothing was erased. {OTHER_STATE}")
    if size := drop_caches(used):
        print(one_line(f"Erased {size / 1e6:.1f} MB of cached films in {folder}."))
    else:
        print(one_line(f"There were no cached films in {folder}."))
    if not used.ledger_note.exists():
        print(f"No client has run from that folder, so a client's cache is elsewhere. {OTHER_STATE}")


@app.command()
def status(state: StateOption = None, as_json: AsJson = False) -> None:
    """Say what the client is doing, and on which device.

    Exits with 0 if all is well, and with 1 if the client is stopped, cut off or at fault. Exits with 2 if no client
    has run with this state folder.
    """
    from cxrfed.client.nvidia import driver_problem
    from cxrfed.client.oversight.activity import print_client, read_clients

    folder = StateFolder(state).folder.absolute()
    if not (clients := read_clients(StateFolder(state))):
        raise InputError(f"{folder}: no client has run from this folder. {OTHER_STATE}")
    healthy = all(client["healthy"] for client in clients)
    warnings = [problem] if (problem := driver_problem()) else []
    if as_json:
        print(
            json.dumps({"state": str(folder), "healthy": healthy, "clients": clients, "warnings": warnings}, indent=2)
        )
    else:
        for client in clients:
            print_client(client)
        for warning in warnings:
            print(one_line(f"warning: {warning}"))
    raise typer.Exit(0 if healthy else 1)
