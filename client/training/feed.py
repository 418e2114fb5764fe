"""Batches of training films on their device, without making it wait."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cxrfed.client.device import kept_on_device, to_input
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.training import accelerate

# Of the GPU's free memory. The rest is left to the network.
_RESIDENT_SHARE = 0.25
_FILMS_A_COPY = 256


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    labels: Tensor
    moves: Tensor | None


def _room(device: torch.device) -> float:
    """The bytes that a site's pixels may take on this device."""
    return _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0] if accelerate.on_gpu(device) else 0


def _resident(films: FilmSet, device: torch.device) -> Tensor | None:
    """These films' pixels, kept on the device from round to round if they fit."""
    kept = kept_on_device(films.caches[0])
    # A changed film gets a new id. The other caches are in the key so that none is mistaken for a later one.
    others = frozenset(films.caches) - {films.caches[0]}
    key = (device, others, hashlib.sha256(films.caches.tobytes() + films.ids.tobytes()).digest())
    if key not in kept:
        first = films[:1].pixels()
        if len(films) * first.nbytes > _room(device):
            return None
        pixels = torch.empty(len(films), *first.shape[1:], dtype=torch.uint8, device=device)
        for place, part in zip(pixels.split(_FILMS_A_COPY), films.batches(_FILMS_A_COPY)):
            place.copy_(torch.from_numpy(part.pixels()))
        kept[key] = pixels
    return kept[key]


class Feed:
    def __init__(self, films: FilmSet, device: torch.device, features: Tensor | None = None) -> None:
        """With the films' `features`, those are the inputs."""
        self._films, self._features = films, features
        self._device = device
        self._pixels = _resident(films, device) if features is None else None
        self._labels = torch.tensor(films.labels, device=device)
        self._moves = None if films.moves is None else torch.tensor(films.moves, dtype=torch.float32, device=device)

    def batches(self, order: Tensor, count: int) -> Iterator[Batch]:
        """The films in this order, as `count` batches of even size."""
        for on_host, indices in zip(order.tensor_split(count), order.to(self._device).tensor_split(count)):
            if self._features is not None:
                yield Batch(self._features[indices], self._labels[indices], None)
                continue
            pixels = self._films[on_host.numpy()].pixels() if self._pixels is None else self._pixels[indices]
            moves = None if self._moves is None else self._moves[indices]
            yield Batch(to_input(pixels, self._device), self._labels[indices], moves)
