"""Running a model over films without changing it."""

import numpy as np
import torch
from torch import Tensor

from cxrfed.client.device import in_batches_that_fit, to_input
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.images.lungs import blank_lungs
from cxrfed.client.scoring.unfamiliar import warnings_for
from cxrfed.client.training import accelerate
from cxrfed.client.training.features import cached_features
from cxrfed.common.errors import InputError
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.models.predictor import Predictor, SavedModel

BATCH = 16
_GPU_BATCH_PIXELS = 128 * 224**2


@torch.no_grad()
def judge(model: SavedModel, pixels: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Log-probabilities, and a warning for each film that is unlike the training films."""
    films = to_input(pixels, model.device)
    features = [stage.features(films) for stage in model.network.stages]
    scores = model.from_logits([stage.head(each) for stage, each in zip(model.network.stages, features)])
    if not scores.isfinite().all():
        raise InputError("MODEL: gives values that are not finite, so its weights are unsound. Train it again.")
    return scores.cpu().double().numpy(), warnings_for(model.network, model.record, pixels, features[0])


def judge_all(model: SavedModel, films: FilmSet) -> tuple[np.ndarray, list[str]]:
    scores, warnings = zip(*(judge(model, batch.pixels()) for batch in films.batches(BATCH)))
    return np.concatenate(scores), [warning for batch in warnings for warning in batch]


def _in_float16(model: Predictor, films: Tensor) -> Tensor:
    """Only the backbones are halved. A film that overflows there gets its full-precision score."""
    with torch.autocast(model.device.type, torch.float16):
        features = [stage.features(films) for stage in model.network.stages]
    scores = model.from_logits([stage.head(each.float()) for stage, each in zip(model.network.stages, features)])
    sound = scores.isfinite().all(dim=1, keepdim=True)
    return scores if sound.all() else torch.where(sound, scores, model(films))


def _batch_size(model: Predictor) -> int:
    if not accelerate.on_gpu(model.device):
        return BATCH
    return max(BATCH, _GPU_BATCH_PIXELS // model.spec.preprocessing.side**2)


def _scores(model: Predictor, films: FilmSet, size: int, blank: bool) -> Tensor:
    halved = accelerate.on_gpu(model.device)
    scores = torch.empty(len(films), len(model.spec.task.classes), device=model.device)
    for place, batch in zip(scores.split(size), films.batches(size)):
        inputs = to_input(blank_lungs(batch.pixels()) if blank else batch.pixels(), model.device)
        place.copy_(_in_float16(model, inputs) if halved else model(inputs))
    return scores


@torch.no_grad()
def score(model: Predictor, films: FilmSet, *, blank: bool = False, must_be_finite: bool = True) -> np.ndarray:
    """Log-probabilities, [film, class]. When memory runs out, the batches are halved."""
    stages = model.network.stages
    if all(stage.has_fixed_features for stage in stages):
        scores = model.from_logits([stage.head(cached_features(stage, films, blank=blank)) for stage in stages])
    else:
        with accelerate.for_scoring(stages):
            scores = in_batches_that_fit(lambda size: _scores(model, films, size, blank), _batch_size(model))
    if must_be_finite and not scores.isfinite().all():
        raise FloatingPointError("the model's output is not finite")
    return scores.nan_to_num(0, 0, -1e30).cpu().double().numpy()


def scored_films(model: Predictor, films: FilmSet, scores: np.ndarray) -> ScoredFilms:
    return ScoredFilms(model.calls, films.labels, films.patients, scores, model.decide(scores))
