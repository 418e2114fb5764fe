"""Whose films a result rests on: the patients by site, and the flow from files to the films that were used."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from cxrfed.common.fields import SPLITS
from cxrfed.common.pages import plots
from cxrfed.common.pages.render import render
from cxrfed.server.report.results import RunResults, SiteData

_CAUSES_SHOWN = 8
_SPLIT_NAMES = dict(zip(SPLITS, ("training", "validation", "test")))


@dataclass(frozen=True)
class FilmFlow:
    """Over all the sites. The films are `found`, less those `left_out`; and those are `used` or `uncounted`."""

    left_out: Counter[str]  # by cause
    used: dict[str, tuple[int, int]]  # films and patients, by what they were used for
    uncounted: int | None  # only a simulation knows

    @property
    def usable(self) -> int:
        return sum(films for films, _ in self.used.values()) + (self.uncounted or 0)

    @property
    def found(self) -> int:
        return self.usable + self.left_out.total()


def role_of(results: RunResults, site: str) -> str:
    if site in results.test.external:
        return "external"
    if not (results.contributions or results.is_evaluation):
        return "took part"  # before 0.3, no run recorded whose updates counted
    if site in results.trained_at:
        return "trained"
    if site in results.contributions and results.contributions[site].rounds:
        return "trained only after the kept round"
    return "trained it earlier" if site in results.made_at else "did not train"


def _total(results: RunResults, site: SiteData, split: str) -> int:
    return results.task.total(np.array([site.films[split].get(label, 0) for label in results.task.labels]))


def _use(results: RunResults, site: str, split: str) -> str:
    if split == "test":
        if site not in results.test.by_site:
            return "test, at sites that gave no result"
        return "test, at external sites" if site in results.test.external else "test"
    if results.is_evaluation:
        return "not used, being training or validation films"
    if split == "train" and results.contributions and site not in results.trained_at:
        return "not used, at sites with no update in the model"
    return _SPLIT_NAMES[split]


def film_flow(results: RunResults) -> FilmFlow:
    films, patients, left_out = Counter[str](), Counter[str](), Counter(results.left_out)
    for name, site in results.data.items():
        left_out.update(site.left_out)
        for split in SPLITS:
            films[_use(results, name, split)] += _total(results, site, split)
            patients[_use(results, name, split)] += site.patients[split]
    usable = [site.usable for site in results.data.values() if site.usable is not None]
    uses = sorted(+films, key=lambda use: (["tra", "val", "tes", "not"].index(use[:3]), use))
    return FilmFlow(
        left_out=left_out,
        used={use: (films[use], patients[use]) for use in uses},
        uncounted=sum(usable) - films.total() if usable else None,
    )


def _flow_chart(results: RunResults) -> str:
    flow, sites = film_flow(results), f"{len(results.data)} site{'' if len(results.data) == 1 else 's'}"
    if results.privacy:
        counted = [f"About {flow.usable:,} patients at {sites}", "Files are not counted under privacy"]
        return plots.flow([(counted, False), ([f"{use}: about {n:,}" for use, (_, n) in flow.used.items()], False)])
    steps = [([f"{flow.found:,} files {'reported by' if flow.uncounted is None else 'at'} {sites}"], False)]
    causes = [f"{count:,}: {cause}" for cause, count in flow.left_out.most_common(_CAUSES_SHOWN)]
    if rest := sum(count for _, count in flow.left_out.most_common()[_CAUSES_SHOWN:]):
        causes.append(f"{rest:,}: other causes")
    steps += [([f"{flow.left_out.total():,} left out", *causes], True), ([f"{flow.usable:,} usable films"], False)]
    if flow.uncounted:
        steps.append(([f"{flow.uncounted:,} in no count, such as groups of too few patients"], True))
    uses = [f"{use}: {films:,} films, {patients:,} patients" for use, (films, patients) in flow.used.items()]
    return plots.flow([*steps, (uses or ["no group is large enough to count"], False)])


def films_section(results: RunResults) -> Markup:
    """For any page about this run, or about others on the same films."""
    used = {name for site in results.data.values() for counts in site.films.values() for name in counts}
    page = render(
        "cxrfed.server.report",
        "films.html",
        results=results,
        roles={name: role_of(results, name) for name in results.data},
        labels=[name for name in results.task.labels if name in used or name in results.task.classes],
        splits={split: name for split, name in _SPLIT_NAMES.items() if not (results.privacy and split == "val")},
        flow=_flow_chart(results),
    )
    return Markup(page)
