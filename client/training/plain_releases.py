"""What a hospital computes for the coordinator without differential privacy. Small groups stay home."""

from pathlib import Path

import numpy as np

from client.data.film_set import SiteFilms
from client.inference.scoring import measure, score, tally
from client.policy import Refuse
from client.training.front_cache import FrontCache
from client.training.kept import KeptOptimizer
from client.training.loop import adopt_statistics, make_optimizer, round_seed, train_stage
from common.labels import SPLITS, label_names
from common.models.network import Classifier, stage_targets
from common.models.vector import Layout, to_vector
from common.protocol import (
    Code,
    Describe,
    Description,
    Evaluate,
    Measure,
    Moments,
    Plan,
    Scores,
    Train,
    Update,
    Weights,
)

# One for the process, so that its limit holds however many sites are simulated.
_FRONT_CACHE = FrontCache()


class PlainReleases:
    def __init__(self, site: str, plan: Plan, films: SiteFilms, min_patients: int, folder: Path) -> None:
        self._site, self._plan, self._films, self._min_patients, self._folder = site, plan, films, min_patients, folder
        self._training = films.splits["train"]
        self.trains = self._training.patient_count >= min_patients

    def describe(self, request: Describe) -> Description:
        labels, splits = len(label_names(request.plan.model.classes)), [self._films.splits[split] for split in SPLITS]
        counts = tuple(tuple(np.bincount(each.labels, minlength=labels).tolist()) for each in splits)
        return Description(counts, tuple(each.patient_count for each in splits), self._films.left_out, self.trains)

    def localised(self, model: Classifier) -> Classifier:
        """With this site's own BatchNorm statistics, if the recipe asks for that."""
        for stage in model.stages if self._plan.recipe.site_statistics and self.trains else []:
            adopt_statistics(stage, self._training, self._plan.recipe.batch_size)
        return model

    def measure(self, request: Measure, model: Classifier) -> Moments:
        with _FRONT_CACHE.scoring(self.localised(model), self._plan.recipe):
            return measure(model, self._training.without_small_groups(self._min_patients)[0])

    def evaluate(self, request: Evaluate, model: Classifier) -> Scores:
        shared, withheld = self._films.splits[request.split].without_small_groups(self._min_patients)
        with _FRONT_CACHE.scoring(self.localised(model), self._plan.recipe):
            return Scores(tally(model.spec, shared, score(model, shared, blank=request.blank_lungs)), withheld)

    def train(self, request: Train, model: Classifier, layout: Layout) -> Update:
        plan, recipe, films = request.plan, request.plan.recipe, self._training
        if len(request.label_weights) != len(label_names(plan.model.classes)):
            raise Refuse(Code.BAD_REQUEST)
        counts, loss = [], 0.0
        for index, (stage, targets) in enumerate(zip(model.stages, stage_targets(plan.model))):
            taught = films[targets.sum(axis=1)[films.labels] > 0]
            counts.append(len(taught) if taught.patient_count >= self._min_patients else 0)
            if not counts[-1]:
                continue
            optimizer = make_optimizer(stage, recipe, request.learning_rate)
            kept = KeptOptimizer(self._folder, index, request.round) if recipe.keep_optimizer else None
            if kept:
                kept.restore(optimizer)
            seed = round_seed(plan.seed, self._site, request.round, index)
            stage_loss = train_stage(stage, optimizer, taught, targets, np.array(request.label_weights), recipe, seed)
            loss += stage_loss * len(taught) / len(films)
            if kept:
                kept.save(optimizer)
        vector = to_vector(model)
        if not (np.isfinite(vector).all() and np.isfinite(loss)):
            raise FloatingPointError("training diverged")
        return Update(Weights(layout.digest, vector), tuple(counts), loss)
