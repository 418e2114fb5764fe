"""A training run as the ServerApp of a stock SuperLink. deploy/flower-app points `flwr run` here."""

import logging
import re
import shlex
import time
from collections.abc import Mapping
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from cxrfed.common.config.settings import Deployment
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.terminal import show_log
from cxrfed.server.app import Coordinator
from cxrfed.server.federation.progress import Progress
from cxrfed.server.federation.waiting import QuorumPolicy
from cxrfed.server.jobs.preparation import check_out_and_model
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.jobs.start import wants_secure_sums
from cxrfed.server.jobs.train_job import TrainJob
from cxrfed.server.report.outcome import print_outcome
from cxrfed.server.transport.grid import Member
from cxrfed.server.transport.stock import StockGrid

log = logging.getLogger(__name__)

_POLL_SECONDS = 2.0

app = ServerApp()


def _words(config: Mapping[str, object], key: str) -> list[str]:
    try:
        return shlex.split(str(config.get(key, "")))
    except ValueError as error:
        raise InputError(f"{key}: {error}. Write it as on a command line.") from error


def _named_members(config: Mapping[str, object]) -> dict[str, Member]:
    external = _words(config, "evaluate-only")
    members: dict[str, Member] = {}
    for word in _words(config, "sites"):
        found = re.fullmatch(r"(.{1,64})=([0-9]{1,20})", word)
        if not found or not found[1].isprintable():
            raise InputError(f"sites: {word!r} is not NAME=ID. `flwr supernode list` shows the ids.")
        if found[1] in members or any(each.node_id == int(found[2]) for each in members.values()):
            raise InputError(f"sites: {word} repeats a name or an id. Give each once.")
        members[found[1]] = Member(int(found[2]), found[1] in external)
    if unknown := set(external) - members.keys():
        raise InputError(f"evaluate-only: {min(unknown)} is not in `sites`. Name its node there.")
    return members


def _connected_members(grid: Grid, at_least: int, seconds: float) -> dict[str, Member]:
    log.info(f"Waiting until {at_least} SuperNodes are connected.")
    until = time.monotonic() + seconds
    while len(nodes := sorted(grid.get_node_ids())) < at_least:
        if time.monotonic() > until:
            raise InputError(f"min-nodes: only {len(nodes)} of {at_least} connected before the deadline. Start more.")
        time.sleep(_POLL_SECONDS)
    return {f"node-{node_id}": Member(node_id, evaluate_only=False) for node_id in nodes}


def _refuse_secure_sums(folder: RunFolder, members: Mapping[str, Member]) -> None:
    """Where `flwr-server run` would hide each site's update, only an explicit setting lets the server see it."""
    trainers = sum(not member.evaluate_only for member in members.values())
    if folder.record().secure if folder.begun else wants_secure_sums(folder.settings, trainers):
        raise InputError(
            "Stock SuperNodes cannot take part in secure aggregation. Use `flwr-server run`, or, to let the "
            "SuperLink see each site's update, start a run with secure_aggregation=false."
        )


@app.main()
def main(grid: Grid, context: Context) -> None:
    show_log()
    config = context.run_config
    settings = parse_settings(Deployment, _words(config, "settings"), problems := Problems())
    folder = RunFolder(Path(settings.out or ".").resolve(), settings, extendable=True)
    check_out_and_model(folder, problems)
    problems.raise_any()

    members = _named_members(config) or _connected_members(grid, int(config.get("min-nodes", 1)), settings.deadline)
    _refuse_secure_sums(folder, members)
    job = TrainJob.of(folder, secure=False)
    coordinator = Coordinator(QuorumPolicy(settings.deadline, settings.quorum), Progress(settings.rounds))
    with folder.claimed():
        coordinator.run(job, folder, StockGrid(grid, members))
    print_outcome(folder)
