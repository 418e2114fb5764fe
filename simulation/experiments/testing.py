"""Scoring a finished run's model again, for figures that need more than metrics.json holds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cxrfed.client.device import choose_device
from cxrfed.client.images.film_set import FilmSet, pool
from cxrfed.client.scoring.scores import score, scored_films
from cxrfed.common import intervals
from cxrfed.common.errors import InputError
from cxrfed.common.intervals import Estimate
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.predictor import Predictor
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.simulation.run import SimulationEnv

RECALL = 0.98


@dataclass(frozen=True)
class ScoredTest:
    films: FilmSet
    scored: ScoredFilms

    @property
    def predictions(self) -> np.ndarray:
        return self.scored.predictions

    @cached_property
    def metrics(self) -> Metrics:
        return Metrics(self.scored.tally(), self.scored.calls)

    @cached_property
    def histograms(self) -> ScoreHistograms:
        return ScoreHistograms.fine(self.scored)

    @property
    def focus(self) -> int:
        return self.scored.task.focus[0]

    def specificity_at_recall(self) -> Estimate | None:
        """Read off these films' own ROC curve, so no threshold chosen beforehand is sure to reach it."""
        if (curves := self.histograms.curves(self.focus)) is None:
            return None
        false, found, _ = curves
        negatives = self.metrics.effective_size(self.scored.task.class_sides(self.focus)[1])
        return intervals.proportion(1 - false[np.argmax(found >= RECALL)], negatives)


def held_out(env: SimulationEnv, run: RunFolder) -> dict[str, FilmSet]:
    """The external sets, or without any, the training sites' test films."""
    external = [site for site in env.sites if site.evaluate_only]
    films = {
        site.name: site.read_films(env.settings, run.settings.spec).splits["test"] for site in external or env.sites
    }
    found = films if external else {"test split": pool(list(films.values()))}
    if not all(map(len, found.values())):
        raise InputError(f"{env.settings.data}: has no test films. Add some, or give external=DIR.")
    return found


def score_run(env: SimulationEnv, run: RunFolder, places: dict[str, FilmSet] | None = None) -> dict[str, ScoredTest]:
    """On the held-out films, unless others are given."""
    network, record = load_model(run.model)
    model, found = Predictor(network.to(choose_device(env.settings.device)), record), {}
    for name, films in (places or held_out(env, run)).items():
        found[name] = ScoredTest(films, scored_films(model, films, score(model, films)))
    return found
