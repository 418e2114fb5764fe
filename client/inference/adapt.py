"""`flwr-client adapt`: fitting the last layer and threshold to a hospital's own labels, if that is shown to help."""

import dataclasses
import secrets
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cxrfed.client.device import to_input
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.inference.paired import mean_balanced_accuracy, paired_difference
from cxrfed.client.inference.scoring import BATCH, scored_films
from cxrfed.client.site.held_out_patients import films_to_adapt
from cxrfed.client.site.site import Site
from cxrfed.client.state import State
from cxrfed.client.training.loss import label_loss
from cxrfed.client.training.selection import folds_by_patient
from cxrfed.common.errors import InputError
from cxrfed.common.labels import focus_index, label_members, label_names
from cxrfed.common.metrics.bins import cut_for_sensitivity
from cxrfed.common.metrics.calibration import base_rates, distinction_aurocs, scaling, verdict_on
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.intervals import Estimate
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.metrics.thresholds import threshold_at, threshold_for_f1, wants_threshold
from cxrfed.common.models.distinctions import distinctions, healthy_index
from cxrfed.common.models.folder import ModelRecord, save_model
from cxrfed.common.models.metadata import Adaptation, OperatingPoint
from cxrfed.common.models.network import Classifier

_FOLDS, _REPEATS = 5, 3
# How much evidence, in nats, it takes to move a logit by about 1. Only the loose one can use features that training
# has left faint, as a hierarchy's first stage leaves those that tell the sick apart.
_FIRM, _LOOSE = 0.05, 0.001


def calibrated_layers(model: Classifier) -> list[Tensor]:
    """Each stage's last layer, its bias as a last column, with the calibration worked in as far as that is linear.

    Fitting starts from these, so it can also learn a distinction that the federation's calibration had shrunk away.
    """
    spec, scalings = model.spec, model.decision.scalings
    layers = [
        torch.cat([stage.head.fc3.weight, stage.head.fc3.bias[:, None]], dim=1).detach().cpu().double()
        for stage in model.stages
    ]
    if not scalings:
        return layers
    if spec.hierarchy == "hierarchical" or len(spec.classes) == 2:
        for layer, each in zip(layers, scalings):
            order = [1, 0] if len(spec.classes) == 2 and healthy_index(spec) else slice(None)
            layer *= each.slope
            layer[:, -1] += layer.new_tensor(each.offsets)[order]
        return layers
    (layer,), (root, leaf) = layers, scalings
    if not spec.factorised:
        return [layer * (root.slope or 1)]
    is_healthy = torch.arange(len(layer)) == healthy_index(spec)
    layer *= torch.where(is_healthy, root.slope, leaf.slope)[:, None]
    layer[is_healthy, -1] += root.offsets[0] - root.offsets[1]
    layer[~is_healthy, -1] += layer.new_tensor(leaf.offsets)
    return [layer]


class _LastLayers:
    """A model's last layers, with what each of them gets from each film."""

    def __init__(self, model: Classifier, films: FilmSet) -> None:
        self._model = model
        self._films = films
        parts: list[list[Tensor]] = [[] for _ in model.stages]
        predictions = []
        with torch.no_grad():
            for batch in films.batches(BATCH):
                inputs = to_input(batch.pixels(), model.device)
                hidden = [stage.head.hidden(stage.features(inputs)) for stage in model.stages]
                logits = [stage.head.fc3(each) for stage, each in zip(model.stages, hidden)]
                predictions.append(model.choose(model.from_logits(logits)).cpu())
                for part, each in zip(parts, hidden):
                    part.append(each.cpu().double())
        self.predictions = torch.cat(predictions).numpy()  # of the model as it came
        self._inputs = [torch.nn.functional.pad(torch.cat(part), (0, 1), value=1.0) for part in parts]
        self._start = calibrated_layers(model)

    def _scores(self, layers: list[Tensor], decision: OperatingPoint, which: np.ndarray) -> Tensor:
        self._model.decision = decision
        return self._model.from_logits([inputs[which] @ layer.T for inputs, layer in zip(self._inputs, layers)])

    def scored(self, layers: list[Tensor], decision: OperatingPoint, which: np.ndarray) -> ScoredFilms:
        return scored_films(self._model, self._films[which], self._scores(layers, decision, which).numpy())

    def fit(self, which: np.ndarray, restraint: float) -> list[Tensor]:
        films, classes = self._films[which], self._model.spec.classes
        allowed = torch.tensor(label_members(classes)[films.labels])
        _, owners, counts = np.unique(films.patients, return_inverse=True, return_counts=True)
        weights = torch.tensor(1 / counts[owners])
        # A step of 1 in the weights, like one in the bias, moves a typical logit by about 1.
        units = [torch.ones(inputs.shape[1]).double() for inputs in self._inputs]
        for unit, inputs in zip(units, self._inputs):
            unit[:-1] /= inputs[which, :-1].norm(dim=1).mean().clamp(min=1e-9)
        steps = [torch.zeros_like(layer, requires_grad=True) for layer in self._start]
        # Lets a model that is far too sure of itself here be toned down as a whole.
        doubt = torch.zeros((), dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.LBFGS([doubt, *steps], max_iter=100, line_search_fn="strong_wolfe")

        def layers() -> list[Tensor]:
            return [layer * (1 - doubt) + step * unit for layer, step, unit in zip(self._start, steps, units)]

        def objective() -> Tensor:
            optimizer.zero_grad()
            loss = label_loss(self._scores(layers(), OperatingPoint(), which), allowed) @ weights
            loss = loss + restraint * torch.stack([step.square().sum() for step in (doubt, *steps)]).sum()
            loss.backward()
            return loss

        optimizer.step(objective)
        return [layer.detach() for layer in layers()]

    def decision(
        self, layers: list[Tensor], aurocs: list[Estimate | None], rule: str | float, which: np.ndarray
    ) -> OperatingPoint:
        """Fitted layers carry this site's base rates. A distinction that its AUROC does not support has only those."""
        spec = self._model.spec
        rates = base_rates(
            np.bincount(self._films.labels[which], minlength=len(label_names(spec.classes))), spec.classes
        )
        scalings = tuple(
            scaling(each, rates, verdict_on(auroc), auroc, offsets=-np.log(each.sides @ rates))
            for each, auroc in zip(distinctions(spec), aurocs)
        )
        decision = OperatingPoint(scalings=scalings, base_rates=tuple(rates.tolist()))
        if not wants_threshold(spec, rule, decision):
            return decision
        films, focus = self.scored(layers, decision, which), focus_index(spec.classes)
        own = films.labels == focus
        threshold = threshold_for_f1(ScoreHistograms.fine(films), focus)
        if not isinstance(rule, str) and own.any():
            threshold = threshold_at(cut_for_sensitivity(films.odds[own, focus], films.patients[own], 1, rule))
        return dataclasses.replace(decision, thresholds={spec.classes[focus]: threshold} if threshold else {})


def _cross_validate(
    last: _LastLayers, films: FilmSet, rule: str | float, restraint: float
) -> tuple[np.ndarray, list[Estimate | None]]:
    """Predictions, [repeat, film], and each distinction's AUROC. Only films of one fold are compared."""
    folds = [folds_by_patient(films, _FOLDS, repeat) == fold for repeat in range(_REPEATS) for fold in range(_FOLDS)]
    fits = [last.fit(~held, restraint) for held in folds]
    unseen = [last.scored(layers, OperatingPoint(), held) for layers, held in zip(fits, folds[:_FOLDS])]
    metrics = Metrics.of_sites([each.tally() for each in unseen], unseen[0].classes)
    aurocs = distinction_aurocs(metrics.within_sites, len(metrics.classes), unseen[0].healthy)
    predictions = np.zeros((_REPEATS, len(films)), int)
    for number, (layers, held) in enumerate(zip(fits, folds)):
        decision = last.decision(layers, aurocs, rule, ~held)
        predictions[number // _FOLDS, held] = last.scored(layers, decision, held).predictions
    return predictions, aurocs


def _require_enough(films: FilmSet, classes: tuple[str, ...], folder: Path) -> None:
    """A model fitted to films that lack a class would learn never to predict it, and seem to gain by that."""
    names = label_names(classes)
    enough = np.array([films[films.labels == label].patient_count >= _FOLDS for label in range(len(names))])
    if lacking := [name for name, known in zip(classes, label_members(classes)[enough].any(axis=0)) if not known]:
        raise InputError(
            f"{folder}: has fewer than {_FOLDS} patients of {' and '.join(lacking)} outside its test split that the "
            "model has not seen. Label more films, or add --include-trained."
        )


def adapt(
    model: Classifier,
    record: ModelRecord,
    folder: Path,
    state: State,
    out: Path,
    rule: str | float,
    *,
    include_trained: bool = False,
) -> tuple[Adaptation, bool]:
    """What cross-validation found, and whether the adapted model was written to `out`."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out}: exists, and was kept. Choose another --out.")
    if record.adaptation:
        raise InputError("MODEL: has been adapted before, and may have seen these films. Start from the run's model.")
    site = Site(folder, state, record.classes, record.preprocessing)
    site.require_usable()
    chosen = films_to_adapt(site, record, include_trained=include_trained)
    films = site.film_set(chosen)
    _require_enough(films, record.classes, folder)

    last, everything = _LastLayers(model, films), np.ones(len(films), bool)
    before = last.predictions[None]
    trials = {restraint: _cross_validate(last, films, rule, restraint) for restraint in (_FIRM, _LOOSE)}
    loose_is_better = paired_difference(films, trials[_LOOSE][0], trials[_FIRM][0], record.classes).low > 0
    restraint = _LOOSE if loose_is_better else _FIRM
    after, aurocs = trials[restraint]
    gain = paired_difference(films, after, before, record.classes)
    scores = (mean_balanced_accuracy(films, each, record.classes) for each in (before, after))
    found = Adaptation(len(films), films.patient_count, next(scores), next(scores), gain, rule)
    if gain.low <= 0:
        return found, False

    layers = last.fit(everything, restraint)
    decision = last.decision(layers, aurocs, rule, everything)
    with torch.no_grad():
        for stage, layer in zip(model.stages, layers):
            stage.head.fc3.weight.copy_(layer[:, :-1])
            stage.head.fc3.bias.copy_(layer[:, -1])
    run = f"{record.run}-adapted-{secrets.token_hex(4)}"
    site.history.note_adaptation(run, chosen)
    save_model(model, out, dataclasses.replace(record.facts, **vars(decision), run=run, adaptation=found))
    return found, True
