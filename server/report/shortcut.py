"""The shortcut audit: how much of a result could come from the site, or from outside the lungs.

A finding needs an interval to show it, so few films or privacy noise raise none. They give a caveat instead.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import yaml

from cxrfed.common.figures import listed, with_interval
from cxrfed.common.intervals import Estimate, Z
from cxrfed.common.metrics.histograms import auroc_from_histograms
from cxrfed.common.metrics.summary import Figures
from cxrfed.common.parsing.loading import CONFIGS
from cxrfed.common.records.parts import attributed
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.task import Task

# A result this close to chance has nothing to explain.
_MIN_GAIN = 0.05
# The audit asks one-sided questions, and gives each 5%.
_ONE_SIDED = 1.644854 / Z


def _above(estimate: Estimate | None, limit: float) -> bool:
    return estimate is not None and estimate.value - (estimate.value - estimate.low) * _ONE_SIDED > limit


def _below(estimate: Estimate | None, limit: float) -> bool:
    return estimate is not None and estimate.value + (estimate.high - estimate.value) * _ONE_SIDED < limit


def _survives(seen: Estimate | None, blanked: Estimate | None, chance: float) -> bool:
    """Blanking the lungs leaves over half of the gain on chance, and what is left is not luck."""
    if seen is None or blanked is None or seen.low <= chance:
        return False
    return blanked.low > chance and blanked.value > max((seen.value + chance) / 2, chance + _MIN_GAIN)


@dataclass(frozen=True)
class ClassAudit:
    overall: Estimate | None
    site_only: float | None
    within: Estimate | None  # over pairs of films from one site
    within_site: dict[str, Estimate | None]
    blanked: Estimate | None
    within_blanked: Estimate | None

    @property
    def halfway(self) -> float:
        return (0.5 + self.overall.value) / 2 if self.overall else 1.0

    @property
    def could_rest_on_site(self) -> bool:
        """The site alone gives over half of the gain on chance."""
        return _above(self.overall, 0.5 + _MIN_GAIN) and (self.site_only or 0) > self.halfway

    @property
    def rests_on_site(self) -> bool:
        """And within sites under half is left and the fall is not luck, or no site holds both sides."""
        if not (self.overall and self.could_rest_on_site):
            return False
        if self.within is None:
            return self.site_only == 1
        return self.within.value < self.halfway and _below(self.within, self.overall.value)


@dataclass(frozen=True)
class Audit:
    balanced_accuracy: float | None
    chance: float
    site_only: float
    blanked: float | None
    classes: dict[str, ClassAudit]
    mostly_site_recognition: bool
    sees_a_shortcut: bool  # some finding is of the site, or of something outside the lungs
    findings: list[str]
    caveats: list[str]  # what these films were too few to settle


def _audit_class(index: int, whole: Figures, sites: Mapping[str, Figures], blanked: Figures | None) -> ClassAudit:
    sides = whole.task.class_sides(index)
    counts = np.array([sides @ site.films for site in sites.values()])
    ranked = counts[np.argsort(counts[:, 0] / np.maximum(counts.sum(axis=1), 1))]
    return ClassAudit(
        overall=whole.auroc(index),
        site_only=auroc_from_histograms(*ranked.T) if counts.sum(axis=0).all() else None,
        within=whole.class_within_sites(index),
        within_site={name: site.class_within_sites(index) for name, site in sites.items()},
        blanked=blanked.auroc(index) if blanked else None,
        within_blanked=blanked.class_within_sites(index) if blanked else None,
    )


def _site_only(training: Mapping[str, np.ndarray], sites: Mapping[str, Figures], calls: Calls) -> float:
    """Call every film by the call of which its site held the largest share in training."""
    task, possible = calls.task, calls.possible
    held = {name: calls.covers[possible] @ attributed(training[name], task.members).sum(axis=0) for name in sites}
    everywhere = np.maximum(np.sum(list(held.values()), axis=0), 1)
    films, right = np.zeros((2, len(task.labels)))
    for name, site in sites.items():
        chosen = possible[np.where(task.topic_classes[:, possible], held[name] / everywhere, -1).argmax(axis=1)]
        films += site.films
        right += site.films * calls.right[:, chosen].any(axis=1)
    recalls = [right[group].sum() / films[group].sum() for group in calls.balanced_groups(films)]
    return float(np.mean(recalls)) if recalls else 0.0


def _site_findings(by_class: Mapping[str, ClassAudit]) -> tuple[list[str], list[str]]:
    findings, caveats = [], []
    for name, each in by_class.items():
        if not (each.overall and each.could_rest_on_site):
            continue
        overall = f"For {name}, AUROC is {each.overall.value:.2f} over all sites"
        inside = f"between films of one site it is {with_interval(each.within)}" if each.within else ""
        if each.rests_on_site:
            unknown = (
                "no site's results cover films both with and without it, so the disease cannot be told from the scanner"
            )
            findings.append(f"{overall}, but {inside or unknown}.")
        elif not _above(each.within, each.halfway):
            caveats.append(f"{overall}, which knowing the site could explain. Too few films rule that out: {inside}.")
    return findings, caveats


def _outside_the_lungs(task: Task) -> set[str]:
    labels = map(task.find_label, yaml.safe_load((CONFIGS / "outside-lungs.yaml").read_bytes()))
    return {task.labels[label] for label in labels if label is not None}


def _seen_when_blanked(by_class: Mapping[str, ClassAudit], meaning: str) -> list[str]:
    """Classes with the same figures share a sentence."""
    names: dict[str, list[str]] = defaultdict(list)
    for name, each in by_class.items():
        pairs = {"within sites": (each.within, each.within_blanked), "over all sites": (each.overall, each.blanked)}
        for where, (seen, blanked) in pairs.items():
            if seen and blanked and _survives(seen, blanked, 0.5):
                names[f"AUROC {where} is {seen.value:.2f}, and still {with_interval(blanked)}"].append(name)
                break
    return [f"For {listed(classes)}, {figures} with the lungs blanked{meaning}" for figures, classes in names.items()]


def audit(
    training: Mapping[str, np.ndarray], whole: Figures, sites: Mapping[str, Figures], blanked: Figures | None
) -> Audit | None:
    """`training` holds each site's films by label. None if there are no two labels to tell apart."""
    task, groups = whole.task, whole.calls.balanced_groups(whole.films)
    if np.count_nonzero(whole.films) < 2:
        return None
    by_class = {task.classes[index]: _audit_class(index, whole, sites, blanked) for index in task.named}
    chance = len({task.label_topic[group.argmax()] for group in groups}) / len(groups) if groups else 0.5
    site_only = _site_only(training, sites, whole.calls) or chance
    score = whole.balanced_accuracy() if chance < 1 else None
    # Under privacy noise other labels may show, and a mean over those would be another figure.
    same_labels = blanked is not None and np.array_equal(blanked.films > 0, whole.films > 0)
    without_lungs = blanked.balanced_accuracy() if blanked and same_labels else None

    # With two classes, each one's figures are the other's.
    judged = dict(by_class)
    if len(task.classes) == len(by_class) == 2:
        del judged[task.classes[1 - task.focus[0]]]
    findings, caveats = _site_findings(judged)
    elsewhere = {name: judged.pop(name) for name in sorted(_outside_the_lungs(task) & judged.keys())}
    caveats += _seen_when_blanked(elsewhere, ". That is no sign of a shortcut, since it shows outside the lungs.")
    outside = _seen_when_blanked(judged, ", so the model reads something outside them.")
    if score and without_lungs and not (outside or elsewhere) and _survives(score, without_lungs, chance):
        outside.append(
            f"Balanced accuracy is {score.value:.2f}, and still {with_interval(without_lungs)} with the lungs "
            "blanked, so the model reads something outside them."
        )
    rests_on_site = bool(findings)
    shown_within = any(_above(each.within, 0.5) for each in by_class.values())
    mostly_site = False
    if score and _above(score, chance) and site_only > max((score.value + chance) / 2, chance + _MIN_GAIN):
        # Where no AUROC over all sites may be had, as under privacy noise, those within sites have to speak alone.
        pooled = any(each.overall for each in by_class.values())
        flat_within = [_below(each.within, 0.5 + score.value - chance) for each in by_class.values() if each.within]
        rests = rests_on_site if pooled else bool(flat_within) and all(flat_within)
        mostly_site = rests and not any(_above(each.within, each.halfway) for each in by_class.values() if pooled)
        if mostly_site:
            compared = f"Knowing only which site a film came from scores {site_only:.2f}; the model scores"
            findings.insert(0, f"This result is mostly site recognition. {compared} {score.value:.2f}.")
    if score and not _above(score, chance) and not shown_within:
        guessing = f"better than guessing: it scores {with_interval(score)}, and chance is {chance:.2f}."
        if _below(score, chance + 3 * _MIN_GAIN):
            findings.insert(0, f"The model does little {guessing}")
        else:
            caveats.insert(0, f"These films do not show that the model does {guessing}")
    return Audit(
        score.value if score else None,
        chance,
        site_only,
        without_lungs.value if without_lungs else None,
        by_class,
        mostly_site,
        rests_on_site or mostly_site or bool(outside),
        findings + outside,
        caveats,
    )
