"""`flwr-sim run`."""

import dataclasses
import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cxrfed.client.device import choose_device
from cxrfed.common.config.settings import ModelSpec, Simulation
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.models.backbones import check_backbone
from cxrfed.common.protocol.messages import MAX_SITES
from cxrfed.common.telemetry import switch_off_telemetry
from cxrfed.server.app import Coordinator
from cxrfed.server.federation.progress import Progress
from cxrfed.server.federation.queries import QuorumPolicy
from cxrfed.server.jobs.final_test import KnownFilms
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.jobs.start import wants_secure_sums
from cxrfed.server.jobs.train_job import TrainJob
from cxrfed.server.strategies.table import make_strategy
from cxrfed.simulation import phantoms
from cxrfed.simulation.dropout import Dropout
from cxrfed.simulation.finding import find_sites
from cxrfed.simulation.grids import open_grid
from cxrfed.simulation.sites import SimulatedSite, predicts_a_deployment

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SimulationEnv:
    """Checked sites, and the settings that find them on disk."""

    sites: Sequence[SimulatedSite]
    settings: Simulation
    synthetic: bool

    def _known_films(self, sites: Sequence[SimulatedSite], spec: ModelSpec) -> KnownFilms:
        films = {site.name: site.read_films(self.settings, spec) for site in sites}
        causes = {name: dict(each.causes.most_common()) for name, each in films.items()}
        return KnownFilms(
            self.synthetic,
            usable={name: sum(map(len, each.splits.values())) for name, each in films.items()},
            left_out={site.name: {} if site.share else causes[site.name] for site in sites},
            left_out_before_dealing=next((causes[site.name] for site in sites if site.share), {}),
        )

    def train(self, folder: RunFolder, sites: Sequence[SimulatedSite], *, tested: bool = True) -> None:
        settings = folder.settings
        if unknown := set(settings.sites or ()) - {site.name for site in self.sites}:
            raise InputError(
                f"sites: {min(unknown)} is not a site. Choose from {', '.join(each.name for each in self.sites)}."
            )
        sites = [site for site in sites if not settings.sites or site.name in settings.sites]
        trainers = sum(not site.evaluate_only for site in sites)
        secure = settings.secure_aggregation is True and wants_secure_sums(settings, trainers)
        # A strategy that needs each site's update could be deployed only without secure aggregation.
        hides = wants_secure_sums(settings, min(trainers, MAX_SITES)) and predicts_a_deployment(settings, trainers)
        hides = hides and not make_strategy(settings, secure=False).needs_single_updates
        # Exact counts in a private run's results would undo its guarantee.
        is_exact = tested and not settings.privacy.on
        known = self._known_films(sites, settings.spec) if is_exact else KnownFilms(self.synthetic)
        job = TrainJob.of(folder, secure=secure, as_if_secure=hides, known=known, tested=tested, hands_over=False)
        progress = Progress(settings.rounds)
        dropout = Dropout(self.settings.site_dropout, settings.seed, progress)
        with folder.claimed(), open_grid(sites, self.settings, dropout) as grid:
            Coordinator(QuorumPolicy(strict=True), progress, dropout.clock).run(job, folder, grid)
        for site in sites:
            site.close_run(self.settings, folder.record().id)


@contextmanager
def checked_sites(settings: Simulation, problems: Problems) -> Iterator[SimulationEnv]:
    """Stops with everything that is wrong, these problems included. Without `data`, draws phantoms."""
    with problems:
        check_backbone(settings.spec)
    with problems:
        choose_device(settings.device)
    if settings.backend == "ray":
        switch_off_telemetry()
    synthetic = settings.data is None
    with ExitStack() as stack:
        if synthetic:
            problems.raise_any()
            log.info("No data= was given, so this run uses synthetic phantom films.")
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cxrfed-")))
            settings = dataclasses.replace(
                settings,
                data=str(phantoms.write_federation(scratch / "sites", phantoms.SITES)),
                external=settings.external or str(phantoms.write_federation(scratch / "external", phantoms.EXTERNAL)),
                state=settings.state if settings.external else str(scratch / "state"),
            )
        sites = find_sites(settings, problems)
        yield SimulationEnv(sites, settings, synthetic)


def output_folder(settings: Simulation, problems: Problems) -> RunFolder:
    folder = RunFolder(
        Path(settings.out or f"runs/{time.strftime('%Y%m%d-%H%M%S')}").resolve(),
        settings,
        extendable=type(settings) is Simulation,
    )
    with problems:
        folder.check_available()
    return folder


def simulate(settings: Simulation, problems: Problems) -> RunFolder:
    folder = output_folder(settings, problems)
    with problems:
        if folder.finished and not folder.extends:
            raise InputError(f"{folder.path}: holds a finished run. Nothing was changed; choose another `out`.")
    with checked_sites(settings, problems) as env:
        env.train(folder, env.sites)
    return folder
