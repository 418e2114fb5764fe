"""Who belongs to a job, and what each has said it holds."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from cxrfed.common.fields import SPLITS
from cxrfed.common.protocol.messages import Description
from cxrfed.common.protocol.sums import training_films
from cxrfed.server.transport.grid import Member, SiteGrid

log = logging.getLogger(__name__)


@dataclass
class Enrolment:
    """The part of the roster that a checkpoint keeps."""

    descriptions: dict[str, Description] = field(default_factory=dict)
    # A site that is invited again keeps its name and gets a new id.
    node_ids: dict[str, int] = field(default_factory=dict)


class Roster:
    def __init__(self, grid: SiteGrid, chosen: Collection[str] | None = None) -> None:
        """With `chosen`, the federation's other members are never asked anything."""
        self._grid, self._chosen = grid, chosen
        self.enrolment = Enrolment()
        # For a job that tests a finished model: the sites that trained it. All others are then external.
        self.training_sites: set[str] | None = None

    @property
    def descriptions(self) -> dict[str, Description]:
        """Also of sites that have left since."""
        return self.enrolment.descriptions

    def members(self) -> dict[str, Member]:
        """Those invited now, connected or not."""
        return {name: each for name, each in self._grid.members().items() if not self._chosen or name in self._chosen}

    def note(self, name: str, member: Member, description: Description) -> None:
        earlier = self.descriptions.get(name)
        self.descriptions[name] = description
        self.enrolment.node_ids[name] = member.node_id
        if description == earlier:
            return
        if earlier and earlier.weights and earlier.films != description.films:
            log.info(f"{name}'s films have changed. The run goes on with its new counts.")
        if not description.trains and name in self.voters:
            log.info(f"{name} has too few training patients to send an update. It will only be tested on.")
        if description.left_out:
            log.info(f"{name} left out {description.left_out} files; `flwr-client check` lists them.")

    @property
    def described(self) -> list[str]:
        """A description without weights was stored by an earlier release, which counted otherwise."""
        ids, descriptions = self.enrolment.node_ids, self.descriptions
        return sorted(
            name
            for name, member in self.members().items()
            if name in descriptions and descriptions[name].weights and ids.get(name, member.node_id) == member.node_id
        )

    @property
    def voters(self) -> set[str]:
        """The members that count towards a quorum."""
        if self.training_sites is not None:
            return self.members().keys() & self.training_sites
        return {name for name, member in self.members().items() if not member.evaluate_only}

    @property
    def external(self) -> set[str]:
        return self.members().keys() - self.voters

    @property
    def trainers(self) -> list[str]:
        voters = self.voters
        return [name for name in self.described if self.descriptions[name].trains and name in voters]

    def training_films(self) -> np.ndarray:
        """By label, over the training sites, with a stand-in for each group that is too small to be counted."""
        return np.sum([training_films(self.descriptions[name]) for name in self.trainers], axis=0)

    def films_by_site(self, split: str) -> dict[str, np.ndarray]:
        """By label, at each training site."""
        return {name: np.array(self.descriptions[name].films[SPLITS.index(split)]) for name in self.trainers}

    def films(self, split: str) -> np.ndarray:
        """By label, over the training sites."""
        return np.sum(list(self.films_by_site(split).values()), axis=0)
