"""A frozen backbone's features. Each film's are worked out once, and kept beside its pixels."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from cxrfed.client.device import in_batches_that_fit, to_input
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.images.lungs import blank_lungs
from cxrfed.client.training import accelerate
from cxrfed.common.models.network import Stage

_BATCH = 16
_KEPT_AT_ONCE = 256  # a kill loses no more


def _key(stage: Stage, blank: bool) -> str:
    return hashlib.sha256(stage.fingerprint() + bytes([blank])).hexdigest()


def _computed(stage: Stage, films: FilmSet, blank: bool) -> np.ndarray:
    def features(size: int) -> np.ndarray:
        pixels = (blank_lungs(each.pixels()) if blank else each.pixels() for each in films.batches(size))
        return torch.cat([stage.features(to_input(each, stage.mean.device)) for each in pixels]).cpu().numpy()

    with accelerate.for_scoring([stage]):
        return in_batches_that_fit(features, _BATCH)


@torch.no_grad()
def cached_features(stage: Stage, films: FilmSet, *, blank: bool = False) -> Tensor:
    """[film, feature], on the stage's device."""
    key, features = _key(stage, blank), np.empty((len(films), stage.width), np.float32)
    for cache in dict.fromkeys(films.caches):
        places = np.flatnonzero(films.caches == cache)
        for part in np.split(places, range(_KEPT_AT_ONCE, len(places), _KEPT_AT_ONCE)):
            ids = films.ids[part].tolist()
            held = cache.features(key, ids)
            if missing := {number: place for number, place in zip(ids, part) if number not in held}:
                new = dict(zip(missing, _computed(stage, films[np.array(list(missing.values()))], blank)))
                cache.keep_features(key, new)
                held |= new
            features[part] = [held[number] for number in ids]
    return torch.from_numpy(features).to(stage.mean.device)
