"""The earlier runs that a continued model comes from, and what they mean for its privacy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from cxrfed.common.fields import Checked, Start

MAX_ANCESTORS = 100
START_NAMES: dict[Start | None, str] = {
    "cxr": "cxrfed's chest X-ray weights (cxr)",
    "imagenet": "its backbone's stock weights (imagenet)",
    "published": "its encoder's published weights, whose own training films are no independent test",
    "random": "random weights",
    "file": "a file of weights",
    None: "pretrained weights",
}
SEEN_BY_PACKAGED_WEIGHTS = (
    "The starting weights, cxr, were trained from ImageNet's on films of the NIH Clinical Center: ChestX-ray14 (Wang "
    "et al. 2017) with its radiologists' boxes, and the RSNA Pneumonia Detection Challenge, as copied in COVIDx and "
    "COVID-QU-Ex. NIH's films, in those sets or any other, are therefore no independent test of this model."
)

Text = Annotated[str, Field(max_length=500)]
RunName = Annotated[str, Field(pattern=r"^[\w-]{0,100}$")]


@dataclass(frozen=True)
class Ancestor(Checked):
    run: RunName
    sha256: Text  # of its weights
    recipe: Text
    kept_round: int | None
    training_films: dict[Text, dict[Text, int]]  # by site and label
    sites: tuple[Text, ...]  # also those that only validated
    delta: float | None = None  # None without differential privacy
    epsilon: dict[Text, float | None] | None = None  # by site, of that run alone
    adapted: bool = False  # at one hospital, without differential privacy
    synthetic: bool = False
    start: Start | None = None


def composed(
    delta: float, epsilon: Mapping[str, float | None], earlier: Sequence[Ancestor]
) -> tuple[float, dict[str, float | None]]:
    """δ and each site's ε over a private run and all before it, by basic composition. None: no bound is known."""
    total = dict(epsilon)
    for ancestor in earlier:
        delta += ancestor.delta or 0
        spent = dict.fromkeys(ancestor.sites) | (ancestor.epsilon or {})
        if ancestor.adapted or not spent:
            # The model does not say whose films those were.
            spent |= dict.fromkeys(total)
        for site, value in spent.items():
            before = total.get(site, 0.0)
            total[site] = None if value is None or before is None else before + value
    return delta, total
