"""What a finished run or evaluation found: metrics.json. Every page, card, table and verdict is a view of this."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cxrfed.common.fields import Start
from cxrfed.common.figures import lead_figure, listed
from cxrfed.common.intervals import Estimate
from cxrfed.common.metrics.summary import MetricsSummary
from cxrfed.common.records.lineage import Ancestor
from cxrfed.common.records.metadata import Brief, Contribution, Guarantee, Verdict
from cxrfed.common.records.population import Population
from cxrfed.common.storage import read_record
from cxrfed.common.task.task import Task
from cxrfed.common.verdict import of_sites
from cxrfed.server.report.migrations import upgrade_results
from cxrfed.server.report.shortcut import Audit

ALL_SITES = "all sites"
_POOLED = (
    "This run's sites were made by pooling or dealing out films. Where those come from several hospitals, "
    "recognising the hospital can raise every figure, also those within sites."
)


@dataclass(frozen=True)
class SiteAuroc:
    name: str
    auroc: Estimate


@dataclass(frozen=True)
class WithinSites:
    """AUROCs over pairs of films from one site."""

    healthy_against_sick: Estimate | None = None
    mean_auroc: Estimate | None = None
    pairs: dict[str, Estimate | None] = field(default_factory=dict)
    worst_site: SiteAuroc | None = None
    classes: dict[str, Estimate | None] = field(default_factory=dict)
    among_sick: dict[str, Estimate | None] = field(default_factory=dict)

    def rows(self, task: Task) -> dict[str, Estimate | None]:
        """By title: those that reports lead with."""
        key, title = lead_figure(task)
        rows = {title: getattr(self, key)}
        for index in task.named if task.has_follow_ups else ():
            if index != task.healthy and task.class_contrast[index] >= len(task.pairs):
                rows[f"{task.classes[index]} against the rest"] = self.classes.get(task.classes[index])
        if len(task.pairs) > 1:
            rows |= list(self.pairs.items())[task.healthy is not None :]
        return rows


@dataclass(frozen=True)
class FinalTest:
    all: MetricsSummary  # the federation's sites together
    sites: dict[str, MetricsSummary]
    external: dict[str, MetricsSummary]
    within: WithinSites = field(default_factory=WithinSites)
    external_within: WithinSites = field(default_factory=WithinSites)
    by: dict[str, dict[str, MetricsSummary]] = field(default_factory=dict)  # by attribute and subgroup
    external_by: dict[str, dict[str, MetricsSummary]] = field(default_factory=dict)

    @property
    def only_external(self) -> bool:
        return bool(self.external) and not self.sites

    @property
    def leading(self) -> WithinSites:
        return self.external_within if self.only_external else self.within

    @property
    def by_site(self) -> dict[str, MetricsSummary]:
        return self.sites | self.external

    @property
    def places(self) -> list[tuple[str, MetricsSummary]]:
        """Each site, and then the federation's together, before the external ones."""
        together = [] if self.only_external else [(ALL_SITES, self.all)]
        return [*self.sites.items(), *together, *self.external.items()]

    @property
    def rows(self) -> list[tuple[str, MetricsSummary]]:
        """`places`, as a table names them."""
        return [(f"{name} (external)" if name in self.external else name, each) for name, each in self.places]


@dataclass(frozen=True)
class SiteData:
    """What a site holds. Its counts are without groups of too few patients."""

    films: dict[str, dict[str, int]]  # by split and label
    patients: dict[str, int]  # by split
    withheld: dict[str, list[str]] = field(default_factory=dict)  # by split: the labels that have such a group
    left_out: dict[str, int] = field(default_factory=dict)  # files, by cause
    population: Population = field(default_factory=Population)
    usable: int | None = None  # its films with those groups, which only a simulation knows

    @property
    def dataset(self) -> str:
        """The filter that chose its films, in words."""
        return self.population.dataset


@dataclass(frozen=True)
class Distinction:
    """A pair of answers."""

    title: str
    held_by: list[str]
    taught_by: list[str]
    verdict: Verdict | None
    validation_auroc: Estimate | None


@dataclass(frozen=True, kw_only=True)
class RunResults:
    """A field with a default is one that some earlier release did not record."""

    job: Literal["train", "evaluate"] = "train"
    run: str = ""
    version: str = ""
    earlier: tuple[Ancestor, ...] = ()  # the runs that made the model that it started from, or tested
    start: Start | None = None
    extended_after: tuple[int, ...] = ()
    cancelled: bool = False
    rounds: int
    kept_round: int
    kept_by: str | None = None  # the validation figure that chose that round, if any did
    given_up: tuple[tuple[int, str], ...] = ()  # rounds that had to be run again, and why
    balancing: tuple[str, ...] = ()  # what training did about the classes' unequal sizes
    classes: tuple[str, ...]
    task: Task
    thresholds: dict[str, float]
    calibrated: bool
    base_rates: dict[str, float] = field(default_factory=dict)  # that the probabilities assume
    synthetic: bool
    pooled_sources: bool = False
    secure_aggregation: bool
    min_contributors: int = 1
    privacy: Guarantee | None
    distinctions: tuple[Distinction, ...] = ()
    limits: tuple[str, ...] = ()
    test: FinalTest
    notes: tuple[str, ...] = ()
    exposures: tuple[str, ...] = ()
    untested: dict[str, str]  # why
    shortcut: Audit | None
    contributions: dict[str, Contribution] = field(default_factory=dict)
    data: dict[str, SiteData]
    left_out: dict[str, int] = field(default_factory=dict)  # by cause: of files that a simulation then dealt out

    @property
    def is_evaluation(self) -> bool:
        return self.job == "evaluate"

    @property
    def trained_at(self) -> list[str]:
        """The sites whose updates in this run are in the kept model."""
        return [name for name, part in self.contributions.items() if part.in_kept_model]

    @property
    def made_at(self) -> list[str]:
        """Also those that trained it in earlier runs."""
        return sorted({*self.trained_at, *(name for run in self.earlier for name in run.training_films)})

    @property
    def unit(self) -> str:
        """What its counts count."""
        return "patients" if self.privacy else "films"

    @property
    def notes_on_films(self) -> list[str]:
        lines = [f"{name} used only these films: {site.dataset}." for name, site in self.data.items() if site.dataset]
        left_out = {f"at {name}": site.left_out for name, site in self.data.items()}
        for where, causes in (left_out | {"before the films were dealt out": self.left_out}).items():
            if causes:
                lines.append(f"Files left out {where}: {listed([f'{n:,} ({why})' for why, n in causes.items()])}.")
        return lines

    @property
    def warnings(self) -> list[str]:
        """What the model cannot tell, and what its figures may owe to a shortcut."""
        findings = self.shortcut.findings if self.shortcut else []
        is_grave = self.shortcut and self.shortcut.mostly_site_recognition
        warnings = [*findings, *self.limits] if is_grave else [*self.limits, *findings]
        return [*warnings, _POOLED] if self.pooled_sources else warnings

    def verdict(self) -> Brief:
        test = self.test
        return of_sites(self.task, test.all, test.sites, test.external, self.warnings, test.by, test.external_by)


def read_results(run: Path) -> RunResults:
    return read_record(run / "metrics.json", RunResults, "Restore it from a backup.", upgrade=upgrade_results)
