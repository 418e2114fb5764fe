"""A simulated hospital: its films, and its ClientApp."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from flwr.clientapp import ClientApp

from cxrfed.client.answers.app import make_client_app
from cxrfed.client.answers.responder import Responder
from cxrfed.client.config.policy import Policy
from cxrfed.client.config.site_file import read_site_file
from cxrfed.client.device import choose_device
from cxrfed.client.hospital import Hospital
from cxrfed.client.images.film_set import SiteFilms, pool
from cxrfed.client.oversight.ledger import Ledger
from cxrfed.client.site.held_out_patients import unfit_for
from cxrfed.client.site.site import Site, open_site
from cxrfed.client.state import StateFolder, clear_working_files
from cxrfed.common.config.settings import ModelSpec, Settings, Simulation
from cxrfed.common.fields import SPLITS
from cxrfed.common.models.frozen import FrozenStore
from cxrfed.common.protocol.messages import Plan
from cxrfed.common.records.population import Population

_LARGEST_EPSILON = 100.0


def predicts_a_deployment(settings: Settings, trainers: int) -> bool:
    """One site alone and the papers' recipes are studies of the films, and keep to no hospital's rules."""
    return trainers > 1 and settings.recipe.name not in ("paper", "imbalance")


def _hospital(folder: Path, settings: Simulation) -> Hospital:
    return Hospital(StateFolder(settings.state), folder, simulated=True)


def read_site(folder: Path, settings: Simulation, spec: ModelSpec, group_column: str | None = None) -> Site:
    hospital = _hospital(folder, settings)
    site = open_site(hospital, spec.task, spec.preprocessing, group_column, private=settings.privacy.on).within(
        settings.dataset
    )
    site.require_usable(leave_out_bad_rows=settings.leave_out_bad_rows)
    return site


class DatasetCache(dict[ModelSpec, SiteFilms]):
    """Films once read. Sites dealt from one data set share one. It reaches other processes empty."""

    def __reduce__(self) -> tuple:
        return DatasetCache, ()


@dataclass(frozen=True)
class SimulatedSite:
    name: str
    folders: tuple[Path, ...]  # more than one: their films pooled
    evaluate_only: bool = False
    share: dict[str, np.ndarray] | None = field(default=None, compare=False)  # by split: places in the pooled films
    datasets: DatasetCache = field(default_factory=DatasetCache, compare=False)

    def _pooled(self, settings: Simulation, spec: ModelSpec) -> SiteFilms:
        parts = [read_site(folder, settings, spec).by_split(test_only=self.evaluate_only) for folder in self.folders]
        splits = {split: pool([part.splits[split] for part in parts]) for split in SPLITS}
        left_out, knows_patients = sum(part.left_out for part in parts), all(part.knows_patients for part in parts)
        division, not_frontal = "".join(part.division for part in parts), sum(part.not_frontal for part in parts)
        # Pooled sites may each mean something else by a data set's name.
        datasets = {part.dataset for part in parts}
        dataset = (
            datasets.pop() if len(datasets) == 1 else Population(f"{settings.dataset}, as each pooled site defines it")
        )
        return SiteFilms(
            splits=splits,
            left_out=left_out,
            test_only=self.evaluate_only,
            knows_patients=knows_patients,
            division=division,
            not_frontal=not_frontal,
            causes=sum((part.causes for part in parts), Counter()),
            dataset=dataset,
        )

    def read_films(self, settings: Simulation, spec: ModelSpec) -> SiteFilms:
        if spec not in self.datasets:
            self.datasets[spec] = self._pooled(settings, spec)
        whole = self.datasets[spec]
        if not self.share:
            return whole
        splits = {split: films[self.share[split]] for split, films in whole.splits.items()}
        return dataclasses.replace(whole, splits=splits, left_out=0, not_frontal=0)

    def without_seen(self, films: SiteFilms, settings: Simulation, spec: ModelSpec, runs: Sequence[str]) -> SiteFilms:
        """What `read_films` gave, less the patients whom those runs have made unfit for their split."""
        fit: dict[str, list[bool]] = {split: [] for split in SPLITS}
        for folder in self.folders:
            site = read_site(folder, settings, spec)
            unfit, _ = unfit_for(site, runs)
            for film in site.films():
                split = "test" if self.evaluate_only else film.split
                fit[split].append(film.person not in unfit.get(split, ()))
        places = self.share or {split: np.arange(len(fit[split])) for split in SPLITS}
        splits = {split: films.splits[split][np.array(fit[split], bool)[places[split]]] for split in SPLITS}
        return dataclasses.replace(films, splits=splits)

    def run_folder(self, settings: Simulation, run: str) -> Path:
        folder = _hospital(self.folders[0], settings).run_folder(run)
        return folder / hashlib.sha256(self.name.encode()).hexdigest()[:16] if self.share else folder

    def note_run(self, settings: Simulation, run: str) -> None:
        read = list(self.datasets.values()) or [self.read_films(settings, settings.spec)]
        for folder in self.folders:
            _hospital(folder, settings).store.history.note_run(run, "".join(films.division for films in read))

    def close_run(self, settings: Simulation, run: str) -> None:
        self.note_run(settings, run)  # the site may have run on a machine with another state folder
        clear_working_files(self.run_folder(settings, run))

    def client_app(self, settings: Simulation, min_patients: int | None = None) -> ClientApp:
        context = _SimulatedContext(self, settings, min_patients)
        return make_client_app(Responder(self.name, context, choose_device(settings.device), holds_weights=False))


@dataclass
class _SimulatedContext:
    site: SimulatedSite
    settings: Simulation
    min_patients: int | None = None  # where its policy sets none; a hospital's default unless given
    is_simulated: bool = True

    def policy(self) -> Policy:
        """A researcher holds all the films, so the limits on updates and on ε hold only where they are demanded."""
        folders = self.site.folders
        policy = read_site_file(folders[0]).policy if len(folders) == 1 else Policy()
        most = policy.max_run_epsilon if policy.require_dp else _LARGEST_EPSILON
        floor = policy.min_patients or self.min_patients
        return dataclasses.replace(policy, min_patients=floor, max_run_epsilon=most, allow_unmasked_updates=True)

    def admit(self, plan: Plan, policy: Policy) -> None:
        """Whoever runs a simulation has approved it."""

    def films_changed(self) -> bool:
        return False

    def datasets(self) -> tuple[str, ...]:
        return ()

    def films(self, plan: Plan, name: str) -> SiteFilms:
        films, earlier = self.site.read_films(self.settings, plan.model), plan.study.earlier_runs
        return self.site.without_seen(films, self.settings, plan.model, earlier) if earlier else films

    def note_training(self, run: str) -> None:
        self.site.note_run(self.settings, run)

    def run_folder(self, run: str) -> Path:
        return self.site.run_folder(self.settings, run)

    def frozen_weights(self) -> FrozenStore:
        return FrozenStore(StateFolder(self.settings.state).weights)

    def ledger(self, run: str, policy: Policy) -> Ledger:
        """One for each run, so a simulation spends nothing of a hospital's real account."""
        ledger = Ledger(self.run_folder(run) / "simulated-ledger.json", policy.epsilon_limit, policy.delta)
        ledger.create()
        return ledger


def pooled(sites: Sequence[SimulatedSite]) -> SimulatedSite:
    return SimulatedSite("pooled", tuple(dict.fromkeys(folder for site in sites for folder in site.folders)))
