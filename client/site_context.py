"""What a hospital's request handling needs of the machine that it runs on."""

from pathlib import Path
from typing import Protocol

from cxrfed.client.config.policy import Policy
from cxrfed.client.config.site_file import read_site_file
from cxrfed.client.images.film_set import SiteFilms
from cxrfed.client.patients.blocks import in_blocks, remembered
from cxrfed.client.patients.history import History
from cxrfed.client.patients.opt_out import settings_stamp
from cxrfed.client.privacy.account import open_ledger
from cxrfed.client.privacy.ledger import Ledger
from cxrfed.client.privacy.studies import Studies
from cxrfed.client.site.held_out_patients import unfit_for
from cxrfed.client.site.site import Site, load_site
from cxrfed.client.state import State
from cxrfed.client.training.groups import groups_of
from cxrfed.common.config.fields import SPLITS
from cxrfed.common.config.settings import ModelSpec
from cxrfed.common.protocol.messages import Plan
from cxrfed.common.task.task import Task


class SiteContext(Protocol):
    is_simulated: bool  # so that sums keep to the rules of secure aggregation without its masks

    def policy(self) -> Policy:
        """As it is now. Raises InputError if it cannot be read."""

    def admit(self, plan: Plan, policy: Policy) -> None:
        """Raises Refuse unless the hospital takes part in this study. No film has been read yet."""

    def films_changed(self) -> bool:
        """Whether the films that were read last may no longer be used as they are."""

    def films(
        self,
        spec: ModelSpec,
        *,
        earlier_runs: tuple[str, ...] = (),
        trained_here: bool = False,
        testing: bool = False,
        private: bool = False,
    ) -> SiteFilms:
        """Nobody whom `earlier_runs` saw is in the test split, and nobody they trained on is in validation.

        With `testing`, all films are test films, unless the site trained in those runs. `trained_here` is the word of
        the model's card on that.
        """

    def films_to_count(self, task: Task) -> SiteFilms:
        """The very films that a run would count, so that subtracting the two shows nothing."""

    def note_training(self, run: str) -> None:
        """That training run is about to use the films that were read last, each in its split."""

    def run_folder(self, run: str) -> Path: ...

    def ledger(self, run: str, policy: Policy) -> Ledger: ...


class SiteFolder:
    """A real hospital's: its site folder and its state folder."""

    is_simulated = False

    def __init__(self, folder: Path, state: State, *, evaluate_only: bool = False) -> None:
        self._folder, self._state, self._evaluate_only = folder, state, evaluate_only
        self._stamp = b""  # of site.yaml and the opt-out list, when the films were read
        self._division = ""

    def policy(self) -> Policy:
        return read_site_file(self._folder).policy

    def admit(self, plan: Plan, policy: Policy) -> None:
        Studies(self._state, self._folder).admit(plan, policy)

    def films_changed(self) -> bool:
        return self._stamp != settings_stamp(self._folder)

    def films(
        self,
        spec: ModelSpec,
        *,
        earlier_runs: tuple[str, ...] = (),
        trained_here: bool = False,
        testing: bool = False,
        private: bool = False,
    ) -> SiteFilms:
        # Taken first, so that a change during a long reading is seen at the next request.
        stamp = settings_stamp(self._folder)
        site = load_site(self._folder, self._state, spec.task, spec.preprocessing, private=private)
        site.require_usable()
        unfit, recorded_here = unfit_for(site, earlier_runs)
        test_only = not (trained_here or recorded_here) if testing else self._evaluate_only
        films = site.by_split(test_only=test_only, unfit=unfit)
        self._stamp, self._division = stamp, films.division
        return films if private else self._in_blocks(site, films)

    def films_to_count(self, task: Task) -> SiteFilms:
        site = load_site(self._folder, self._state, task, None)
        site.require_usable()
        return self._in_blocks(site, site.by_split(test_only=self._evaluate_only))

    def blocks_file(self) -> Path:
        return self._state.blocks_file

    def _in_blocks(self, site: Site, films: SiteFilms) -> SiteFilms:
        floor = self.policy().floor
        own = {"test": site.films()} if self._evaluate_only else {split: site.films(split) for split in SPLITS}
        sets = {split: site.film_set(each) for split, each in own.items()}
        with remembered(self.blocks_file(), self._folder) as memory:
            return in_blocks(memory, site.task, sets, films, lambda each: groups_of(each, floor) >= 0, floor)

    def note_training(self, run: str) -> None:
        History(self._state, self._folder).note_run(run, self._division)

    def run_folder(self, run: str) -> Path:
        return self._state.run_folder(self._folder, run)

    def ledger(self, run: str, policy: Policy) -> Ledger:
        return open_ledger(self._folder, policy, self._state)
