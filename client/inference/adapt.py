"""`flwr-client adapt`: fitting the last layer and threshold to a hospital's own labels, if that is shown to help."""

import copy
import dataclasses
import logging
import secrets
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cxrfed.client.device import to_input
from cxrfed.client.hospital import Hospital
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.inference.cutoffs import RatePromise, films_to_fit, with_cut
from cxrfed.client.inference.loading import check_new_folder
from cxrfed.client.inference.paired import paired_difference
from cxrfed.client.inference.targets import Target
from cxrfed.client.patients.groups import patients_by_label
from cxrfed.client.scoring.scores import BATCH, scored_films
from cxrfed.client.site.site import Site, open_site
from cxrfed.client.training.loss import Loss
from cxrfed.client.training.selection import folds_by_patient
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.figures import listed
from cxrfed.common.intervals import Estimate
from cxrfed.common.metrics.calibration import base_rates, scaling, verdicts_on
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.metrics.thresholds import CONFIDENCE, own_odds, threshold_for_f1, thresholded_classes
from cxrfed.common.models.folder import save_model
from cxrfed.common.models.predictor import Predictor, SavedModel
from cxrfed.common.records.metadata import Adaptation, Cutoff, Judgement, ModelRecord, OperatingPoint, Verdict
from cxrfed.common.records.parts import output_answers
from cxrfed.common.task.task import UNKNOWN, Task

log = logging.getLogger(__name__)

_FOLDS, _REPEATS = 5, 3
# How much evidence, in nats, it takes to move a logit by about 1. Only the loose one can use features that training
# has left faint, as a hierarchy's first stage leaves those that tell the sick apart.
_FIRM, _LOOSE = 0.05, 0.001


def calibrated_layers(model: Predictor) -> list[Tensor]:
    """Each stage's last layer, its bias as a last column, with the calibration worked in as far as that is linear."""
    spec, scalings = model.spec, model.decision.scalings
    layers = [
        torch.cat([stage.head.fc3.weight, stage.head.fc3.bias[:, None]], dim=1).detach().cpu().double()
        for stage in model.network.stages
    ]
    if not scalings:
        return layers
    task = spec.task
    if task.has_follow_ups and not (spec.factorised or spec.hierarchy == "hierarchical"):
        return [layers[0] * (scalings[0].slope or 1)]
    slopes = np.array([each.slope for each in scalings])[task.question_of]
    offsets = np.concatenate([each.offsets for each in scalings])
    for span in task.spans if spec.factorised else ():
        offsets[span] -= offsets[span] @ (task.sides[span].sum(axis=1) > 1)  # such an answer's logit stays 0
    for layer, answers in zip(layers, output_answers(spec)):
        layer *= torch.tensor(slopes[answers, None])
        layer[:, -1] += torch.tensor(offsets[answers])
    return layers


class _LastLayers:
    """A model's last layers, with what each of them gets from each film."""

    def __init__(self, model: Predictor, films: FilmSet) -> None:
        """A topic that no film has a label for stays as it is."""
        self._model = model
        self._films = films
        parts: list[list[Tensor]] = [[] for _ in model.network.stages]
        scores = []
        with torch.no_grad():
            for batch in films.batches(BATCH):
                inputs = to_input(batch.pixels(), model.device)
                hidden = [stage.head.hidden(stage.features(inputs)) for stage in model.network.stages]
                logits = [stage.head.fc3(each) for stage, each in zip(model.network.stages, hidden)]
                scores.append(model.from_logits(logits).cpu())
                for part, each in zip(parts, hidden):
                    part.append(each.cpu().double())
        self.as_it_came = scored_films(model, films, torch.cat(scores).double().numpy())
        self._before = model.decision
        task = model.spec.task
        self._refitted = (films.labels != UNKNOWN).any(axis=0)[task.topic_of]  # [class]
        self._rows = [
            torch.tensor(task.sides[answers] @ self._refitted)[:, None] for answers in output_answers(model.spec)
        ]
        self._inputs = [torch.nn.functional.pad(torch.cat(part), (0, 1), value=1.0) for part in parts]
        self._start = calibrated_layers(model)

    def _scores(self, layers: list[Tensor], decision: OperatingPoint, which: np.ndarray) -> Tensor:
        logits = [inputs[which] @ layer.T for inputs, layer in zip(self._inputs, layers)]
        return Predictor(self._model.network, decision).from_logits(logits)

    def scored(self, layers: list[Tensor], decision: OperatingPoint, which: np.ndarray) -> ScoredFilms:
        scores = self._scores(layers, decision, which).numpy()
        return scored_films(Predictor(self._model.network, decision), self._films[which], scores)

    def refits(self, answer: str) -> bool:
        task = self._model.spec.task
        return bool(task.sides[task.answers.index(answer)] @ self._refitted)

    def fit(self, which: np.ndarray, restraint: float) -> list[Tensor]:
        films, task = self._films[which], self._model.spec.task
        criterion, labels = Loss(task.members, task.topic_classes), torch.tensor(films.labels)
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
            return [
                layer + (step * unit - layer * doubt) * rows
                for layer, step, unit, rows in zip(self._start, steps, units, self._rows)
            ]

        def objective() -> Tensor:
            optimizer.zero_grad()
            loss = criterion(self._scores(layers(), OperatingPoint(), which), labels).sum(dim=1) @ weights
            loss = loss + restraint * torch.stack([step.square().sum() for step in (doubt, *steps)]).sum()
            loss.backward()
            return loss

        optimizer.step(objective)
        return [layer.detach() for layer in layers()]

    def decision(self, layers: list[Tensor], aurocs: list[Estimate | None], which: np.ndarray) -> OperatingPoint:
        """Fitted layers carry this site's base rates. `aurocs` is [pair], and decides which are told apart."""
        task, before = self._model.spec.task, self._before
        rates = base_rates(task.count(self._films.labels[which]), task)
        rates = np.where(self._refitted, rates, before.base_rates or rates)
        earlier = before.judgements or [Judgement(Verdict.UNCHECKED)] * len(task.pairs)
        judgements = [
            Judgement(verdict if auroc else Verdict.NOT_LEARNT, auroc)
            if self.refits(task.answers[pair.answers[0]])
            else kept
            for pair, auroc, verdict, kept in zip(task.pairs, aurocs, verdicts_on(aurocs), earlier)
        ]
        scalings = tuple(scaling(task, index, rates, judgements, offsets=None) for index in range(len(task.questions)))
        decision = OperatingPoint(scalings=scalings, base_rates=tuple(rates.tolist()))
        films = self.scored(layers, decision, which)
        histograms = ScoreHistograms.fine(films)
        found = {task.classes[i]: threshold_for_f1(histograms, i) for i in thresholded_classes(films.calls, "f1")}
        thresholds = {name: each for name, each in before.thresholds.items() if not self.refits(name)}
        return dataclasses.replace(
            decision, thresholds=thresholds | {name: each for name, each in found.items() if each}
        )


def _cross_validate(
    last: _LastLayers, films: FilmSet, restraint: float
) -> tuple[list[ScoredFilms], list[Estimate | None]]:
    """Each repeat's out-of-fold scores and calls, and each pair's AUROC. Only films of one fold are compared."""
    folds = [folds_by_patient(films, _FOLDS, repeat) == fold for repeat in range(_REPEATS) for fold in range(_FOLDS)]
    fits = [last.fit(~held, restraint) for held in folds]
    unseen = [last.scored(layers, OperatingPoint(), held) for layers, held in zip(fits, folds[:_FOLDS])]
    aurocs = Metrics.of_sites([each.tally() for each in unseen], unseen[0].calls).pair_aurocs()
    predictions = np.zeros((_REPEATS, *films.labels.shape), int)
    scores = np.zeros((_REPEATS, *last.as_it_came.log_probabilities.shape))
    for number, (layers, held) in enumerate(zip(fits, folds)):
        scored = last.scored(layers, last.decision(layers, aurocs, ~held), held)
        predictions[number // _FOLDS, held] = scored.predictions
        scores[number // _FOLDS, held] = scored.log_probabilities
    return [ScoredFilms(scored.calls, films.labels, films.patients, *each) for each in zip(scores, predictions)], aurocs


def _with_enough_patients(films: FilmSet, task: Task, folder: Path) -> FilmSet:
    """A topic fitted to films that lack one of its classes would never predict that, and seem to gain by it."""
    patients = patients_by_label(films, task)
    lacking = ~task.members[patients >= _FOLDS].any(axis=0)
    topics = task.topic_classes @ lacking
    few = f"{folder}: has fewer than {_FOLDS} patients of {listed(list(np.array(task.classes)[lacking]))}"
    if topics.all():
        raise InputError(
            f"{few}. Test patients count only with --include-test, and those that the model has seen only with "
            "--include-trained. Label more films, or set only a cut-off with `flwr-client calibrate`."
        )
    if topics.any():
        log.info(f"{few}, so the model stays as it is for those findings.")
    return dataclasses.replace(films, labels=np.where(topics, UNKNOWN, films.labels))


def _promised(model: SavedModel, site: Site, films: FilmSet, scores: np.ndarray, promise: RatePromise) -> ModelRecord:
    """With thresholds for each singled-out class, from `scores` of a model that was not fitted to these films."""
    record, task, too_few, cutoffs = model.record, model.record.task, Problems(), list[Cutoff]()
    for index in thresholded_classes(model.calls, promise.rate):
        target = Target(task, task.path(index)[-1])
        answers, odds = own_odds(scored_films(model, films, scores), index)
        with too_few:
            for answer, threshold in zip(answers, promise.thresholds(site, target, odds)):
                record = with_cut(record, Target(task, answer), threshold)
            model = model.with_record(record)
            cutoffs.append(promise.cutoff(site, target, answers, scored_films(model, films, scores)))
    if not cutoffs:
        too_few.raise_any()
        raise InputError(f"{site.folder}: even adapted, the model cannot tell the classes apart. Label more films.")
    for line in too_few.lines:
        log.warning(line)
    return dataclasses.replace(record, cutoffs=(*record.cutoffs, *cutoffs))


def fit_last_layer(
    model: SavedModel, site: Site, films: FilmSet, rule: str | float
) -> tuple[Adaptation, SavedModel | None]:
    """What cross-validation found, and the new model, if there is one.

    The last layer changes only with a clear gain. A sensitivity as the `rule` gets its thresholds either way.
    """
    network, record, promise = model.network, model.record, _promise_of(rule)
    films = _with_enough_patients(films, record.task, site.folder)
    last, everything = _LastLayers(model, films), np.ones(len(films), bool)
    trials = {restraint: _cross_validate(last, films, restraint) for restraint in (_FIRM, _LOOSE)}
    restraint = _LOOSE if paired_difference(trials[_LOOSE][0], trials[_FIRM][0])[2].low > 0 else _FIRM
    adapted, aurocs = trials[restraint]
    after, before, gain = paired_difference(adapted, [last.as_it_came])
    found, unseen = Adaptation(len(films), films.patient_count, before, after, gain, rule), last.as_it_came
    if gain.low > 0:
        layers, unseen = last.fit(everything, restraint), adapted[0]
        decision = last.decision(layers, aurocs, everything)
        network = copy.deepcopy(network)
        with torch.no_grad():
            for stage, layer in zip(network.stages, layers):
                stage.head.fc3.weight.copy_(layer[:, :-1])
                stage.head.fc3.bias.copy_(layer[:, -1])
        run = f"{record.run}-adapted-{secrets.token_hex(4)}"
        cutoffs = tuple(each for each in record.cutoffs if not last.refits(each.finding))
        if cutoffs != record.cutoffs:
            log.info("The new last layer replaces this hospital's earlier cut-offs. Run calibrate on the new model.")
        record = dataclasses.replace(record, **vars(decision), run=run, adaptation=found, cutoffs=cutoffs)
    elif not promise:
        return found, None
    if promise:
        record = _promised(SavedModel(network, decision=record), site, films, unseen.log_probabilities, promise)
    return found, SavedModel(network, decision=record)


def _promise_of(rule: str | float) -> RatePromise | None:
    return None if isinstance(rule, str) else RatePromise("sensitivity", rule, CONFIDENCE)


def adapt(
    model: SavedModel,
    hospital: Hospital,
    out: Path,
    rule: str | float,
    *,
    include_trained: bool = False,
    include_test: bool = False,
    dataset: str | None = None,
) -> tuple[Adaptation, ModelRecord | None]:
    """What cross-validation found, and the model that was written to `out`, if any."""
    _promise_of(rule)  # before the slow part
    check_new_folder(out)
    if model.record.adaptation:
        raise InputError("MODEL: has been adapted before, and may have seen these films. Start from the run's model.")
    site = open_site(hospital, model.record.task, model.record.preprocessing).within(dataset)
    site.require_usable()
    chosen = films_to_fit(site, model.record, include_trained=include_trained, include_test=include_test)
    found, new = fit_last_layer(model, site, site.film_set(chosen), rule)
    if not new:
        return found, None
    record, earlier = new.record, model.record.cutoffs
    for name in [record.run] if record.adaptation else [each.id for each in record.cutoffs if each not in earlier]:
        site.history.note_adaptation(name, chosen)
    save_model(new.network, out, record.facts, replace=False)
    return found, record
