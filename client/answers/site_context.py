"""What answering a coordinator needs of the hospital, real or simulated."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from cxrfed.client.config.policy import Policy
from cxrfed.client.hospital import Hospital
from cxrfed.client.images.film_set import SiteFilms
from cxrfed.client.oversight.ledger import Ledger
from cxrfed.client.oversight.studies import Studies
from cxrfed.client.patients.blocks import in_blocks
from cxrfed.client.patients.history import picture_key
from cxrfed.client.site.datasets import find_dataset
from cxrfed.client.site.held_out_patients import unfit_for
from cxrfed.client.site.site import open_site
from cxrfed.common.fields import SPLITS
from cxrfed.common.kit import Kit
from cxrfed.common.models.frozen import FrozenStore
from cxrfed.common.protocol.messages import Plan


class SiteContext(Protocol):
    is_simulated: bool  # so that sums keep to the rules of secure aggregation without its masks

    def policy(self) -> Policy:
        """As it is now. Raises InputError if it cannot be read."""

    def datasets(self) -> tuple[str, ...]: ...

    def admit(self, plan: Plan, policy: Policy) -> None:
        """Raises Refuse unless the hospital takes part in this study. No film has been read yet."""

    def films_changed(self) -> bool:
        """Whether the films that were read last may no longer be used as they are."""

    def films(self, plan: Plan, name: str) -> SiteFilms:
        """For the site of this name. A count gets the very films of a run, so that subtracting the two shows nothing.

        Nobody whom the plan's earlier runs saw is in the test split, and nobody they trained on is in validation. In a
        test of a model all films are test films, unless the site trained in those runs.
        """

    def note_training(self, run: str) -> None:
        """That training run is about to use the films that were read last, each in its split."""

    def run_folder(self, run: str) -> Path: ...

    def frozen_weights(self) -> FrozenStore: ...

    def ledger(self, run: str, policy: Policy) -> Ledger: ...


@dataclass
class HospitalContext:
    """A real hospital's, towards one coordinator."""

    hospital: Hospital
    kit: Kit | None = None  # a stock SuperNode has none
    evaluate_only: bool = False
    is_simulated: bool = False
    _read_with: object = None  # site.yaml and the opt-outs
    _division: str = ""

    def policy(self) -> Policy:
        return self.hospital.policy()

    def datasets(self) -> tuple[str, ...]:
        return tuple(self.hospital.site_file().datasets)

    def admit(self, plan: Plan, policy: Policy) -> None:
        hospital, name = self.hospital, plan.study.dataset
        chosen = str(find_dataset(hospital.folder, hospital.site_file(), name)) if name else ""
        Studies(hospital.state, hospital.folder, self.kit).admit(plan, policy, chosen)

    def _settings(self) -> object:
        return self.hospital.site_file(), self.hospital.opt_outs().digest

    def films_changed(self) -> bool:
        return self._read_with != self._settings()

    def films(self, plan: Plan, name: str) -> SiteFilms:
        study, spec, private = plan.study, plan.model, plan.privacy.on
        # Taken first, so that a change during a long reading is seen at the next request.
        settings = self._settings()
        whole = open_site(
            self.hospital, spec.task, None if study.job == "count" else spec.preprocessing, private=private
        )
        site = whole.within(study.dataset)
        site.require_usable()
        unfit, recorded_here = unfit_for(whole, study.earlier_runs)
        test_only = not (name in study.trained_at or recorded_here) if study.job == "evaluate" else self.evaluate_only
        films = site.by_split(test_only=test_only, unfit=unfit)
        self._read_with, self._division = settings, films.division
        if private:
            return films
        own = {"test": whole.films()} if self.evaluate_only else {split: whole.films(split) for split in SPLITS}
        sets = {split: whole.film_set(each) for split, each in own.items()}
        chosen = list(map(picture_key, site.inventory.films)) if study.dataset else None
        with self.hospital.store.blocks(study.dataset) as memory:
            return in_blocks(memory, spec.task, sets, films, self.policy().floor, chosen)

    def note_training(self, run: str) -> None:
        self.hospital.store.history.note_run(run, self._division)

    def run_folder(self, run: str) -> Path:
        return self.hospital.run_folder(run)

    def frozen_weights(self) -> FrozenStore:
        return FrozenStore(self.hospital.state.weights)

    def ledger(self, run: str, policy: Policy) -> Ledger:
        return self.hospital.ledger(policy)
