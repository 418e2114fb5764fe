"""What a hospital does with each request."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from client.data.film_set import FilmSet, SiteFilms
from client.data.site_file import Policy
from client.inference.scoring import measure, score, tally
from client.policy import Refuse, check_plan
from client.training.kept import KeptOptimizer
from client.training.loop import adopt_statistics, make_optimizer, round_seed, train_stage
from common.config import ModelSpec
from common.labels import SPLITS, label_names
from common.metrics import Metrics
from common.models.folder import save_model
from common.models.network import Classifier, stage_targets
from common.models.vector import Layout, load_vector, to_vector
from common.protocol import (
    Code,
    Describe,
    Description,
    Done,
    Evaluate,
    Finish,
    Measure,
    Plan,
    Reply,
    Request,
    Scores,
    Train,
    Update,
    Weights,
)
from common.storage import private_folder, write_record
from common.terminal import say


@lru_cache(maxsize=1)
def _working_model(spec: ModelSpec, dropout: tuple[float, float], device: torch.device) -> tuple[Classifier, Layout]:
    """Every request brings its weights, so simulated hospitals in one process share one network."""
    model = Classifier(spec, dropout).to(device)
    return model, Layout(model)


class Hospital:
    def __init__(
        self,
        name: str,
        read_films: Callable[[ModelSpec], SiteFilms],
        run_folder: Callable[[str], Path],
        policy: Policy,
        device: torch.device,
    ) -> None:
        self.name, self.policy, self.device = name, policy, device
        self._read_films, self._run_folder = read_films, run_folder
        self._loaded: tuple[Plan, SiteFilms] | None = None

    @property
    def _min_patients(self) -> int:
        return self.policy.min_patients or 5

    def forget_films(self) -> None:
        """Read the folder again at the next request."""
        self._loaded = None

    def answer(self, request: Request) -> Reply:
        plan = request.plan
        check_plan(plan, self.policy)
        if self._loaded is None or self._loaded[0] != plan:
            self._loaded = plan, self._read_films(plan.model)
        films = self._loaded[1]
        training = films.splits["train"]
        trains = training.patient_count >= self._min_patients
        if isinstance(request, Describe):
            labels = len(label_names(plan.model.classes))
            splits = [films.splits[split] for split in SPLITS]
            counts = tuple(tuple(np.bincount(each.labels, minlength=labels).tolist()) for each in splits)
            return Description(counts, tuple(each.patient_count for each in splits), films.left_out, trains)
        if isinstance(request, Train | Measure) and not trains:
            raise Refuse(Code.NOT_TRAINING)

        model, layout = self._load(plan, request.weights)
        if isinstance(request, Train):
            return self._train(request, model, layout, training)
        if plan.recipe.site_statistics and trains:
            for stage in model.stages:
                adopt_statistics(stage, training, plan.recipe.batch_size)
        match request:
            case Measure():
                return measure(model, training.without_small_groups(self._min_patients)[0])
            case Evaluate():
                shared, withheld = films.splits[request.split].without_small_groups(self._min_patients)
                return Scores(tally(plan.model, shared, score(model, shared, blank=request.blank_lungs)), withheld)
            case Finish():
                return self._finish(plan, model, films.splits["test"])

    def _load(self, plan: Plan, weights: Weights) -> tuple[Classifier, Layout]:
        model, layout = _working_model(plan.model, plan.recipe.dropout, self.device)
        if not layout.fits(weights):
            raise Refuse(Code.BAD_REQUEST, "the weights do not fit the model that this machine's timm builds")
        load_vector(model, weights.vector)
        return model, layout

    def _train(self, request: Train, model: Classifier, layout: Layout, films: FilmSet) -> Update:
        plan, recipe = request.plan, request.plan.recipe
        if len(request.label_weights) != len(label_names(plan.model.classes)):
            raise Refuse(Code.BAD_REQUEST)
        folder = private_folder(self._run_folder(plan.run))
        # Tells `flwr-client evaluate` that the model has seen this site's training films.
        (folder / "trained").touch()
        counts, loss = [], 0.0
        for index, (stage, targets) in enumerate(zip(model.stages, stage_targets(plan.model))):
            taught = films[targets.sum(axis=1)[films.labels] > 0]
            counts.append(len(taught) if taught.patient_count >= self._min_patients else 0)
            if not counts[-1]:
                continue
            optimizer = make_optimizer(stage, recipe, request.learning_rate)
            kept = KeptOptimizer(folder, index, request.round) if recipe.keep_optimizer else None
            if kept:
                kept.restore(optimizer)
            seed = round_seed(plan.seed, self.name, request.round, index)
            stage_loss = train_stage(stage, optimizer, taught, targets, np.array(request.label_weights), recipe, seed)
            loss += stage_loss * len(taught) / len(films)
            if kept:
                kept.save(optimizer)
        vector = to_vector(model)
        if not (np.isfinite(vector).all() and np.isfinite(loss)):
            raise FloatingPointError("training diverged")
        return Update(Weights(layout.digest, vector), tuple(counts), loss)

    def _finish(self, plan: Plan, model: Classifier, test: FilmSet) -> Done:
        folder = private_folder(self._run_folder(plan.run))
        save_model(model, folder / "model", run=plan.run)
        results = Metrics(tally(plan.model, test, score(model, test)), plan.model.classes).summary()
        write_record(folder / "metrics.json", {"test": results})
        for file in folder.glob("*.optimizer"):
            file.unlink()
        say(f"The run has ended. Its model, and the results on this site's {len(test)} test films: {folder}")
        return Done()
