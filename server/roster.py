"""What the sites have said they hold, and who can therefore be asked what."""

import numpy as np

from common.errors import Failure
from common.labels import SPLITS
from common.protocol import Describe, Description, Plan, Reply, Request
from common.terminal import say
from server.checks import WRONG_COUNTS, ReplyChecks
from server.federation import Federation, Patience
from server.grid import SiteGrid
from server.progress import Progress

# A site that is connected describes itself at once, unless it is still reading its films; then it joins a later round.
_LATECOMER_SECONDS = 5.0


class Roster:
    def __init__(
        self,
        grid: SiteGrid,
        plan: Plan,
        descriptions: dict[str, Description],
        checks: ReplyChecks,
        progress: Progress,
        patience: Patience | None,
    ) -> None:
        self.descriptions = descriptions
        self._grid, self._plan, self._checks = grid, plan, checks
        self._outdated: set[str] = set()
        self.federation = Federation(grid, self._flaw, progress, patience)
        self.quorum = patience.quorum if patience else None
        grid.limit_replies(checks.largest_reply)

    def _flaw(self, name: str, request: Request, reply: Reply) -> str | None:
        flaw = self._checks.flaw(request, reply, self.descriptions.get(name))
        if flaw == WRONG_COUNTS:
            # Most likely the hospital added films and restarted.
            self._outdated.add(name)
        return flaw

    def gather(self) -> None:
        """Have new and changed sites describe themselves. The first time, wait for them."""
        members = self._grid.members()
        unknown = (members.keys() - self.descriptions.keys()) | self._outdated
        if not self.descriptions:
            replies = self.federation.ask(Describe(self._plan), unknown, quorum=self.quorum)
        else:
            replies = self.federation.ask(Describe(self._plan), unknown, quorum=0, deadline=_LATECOMER_SECONDS)
        for name, description in replies:
            self.descriptions[name] = description
            self._outdated.discard(name)
            if not description.trains and name in members and not members[name].evaluate_only:
                say(f"{name} has too few training patients to send an update. It will only be tested on.")
            if description.left_out:
                say(f"{name} left out {description.left_out} files; `flwr-client check` lists them.")
        if not self.trainers:
            raise Failure("No site has enough training patients. Add films, or invite another site.")

    @property
    def described(self) -> list[str]:
        return sorted(self.descriptions.keys() & self._grid.members().keys())

    @property
    def external(self) -> set[str]:
        return {name for name, member in self._grid.members().items() if member.evaluate_only}

    @property
    def trainers(self) -> list[str]:
        external = self.external
        return [name for name in self.described if self.descriptions[name].trains and name not in external]

    def films(self, split: str) -> np.ndarray:
        """By label, over the training sites."""
        return np.sum([self.descriptions[name].films[SPLITS.index(split)] for name in self.trainers], axis=0)
