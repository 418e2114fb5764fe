"""A run's facts, by the items of the TRIPOD+AI checklist (Collins et al., 2024, doi:10.1136/bmj-2023-078378)."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from cxrfed.common.config.settings import Settings
from cxrfed.common.figures import estimate_in, lead_figure, listed, with_interval
from cxrfed.common.records.lineage import START_NAMES
from cxrfed.server.report.films import film_flow
from cxrfed.server.report.results import RunResults

_CLASSES_BY_SITE = "“The films” gives each site's classes."


@dataclass(frozen=True)
class Item:
    number: str
    topic: str
    known: str = ""
    to_add: str = ""  # what only the authors can say


def _sites(names: Iterable[str]) -> str:
    return listed(list(names)) or "no site"


def _setting(results: RunResults) -> str:
    sentences = [f"Trained at {_sites(results.made_at)}.", f"Tested at {_sites(results.test.by_site)}."]
    if idle := [name for name in results.test.sites if name not in results.made_at]:
        sentences.append(f"In the federation, but with no update in the model: {_sites(idle)}.")
    return " ".join([*sentences, f"External: {_sites(results.test.external)}."])


def _numbers(results: RunResults) -> str:
    test, data = results.test, results.data
    validating = [] if results.is_evaluation else [name for name in data if name not in test.external]
    groups = {
        "training": [data[name].films["train"] for name in results.trained_at],
        "validation": [data[name].films["val"] for name in validating],
    }
    for title, rows in (("test", [test.all]), ("external", test.external.values())):
        groups[title] = [dict(zip(row["confusion_rows"], map(sum, row["confusion"]))) for row in rows]
    totals = {title: sum(map(Counter, each), Counter[str]()) for title, each in groups.items()}
    parts = "; ".join(
        f"{title} {', '.join(f'{count:,} {label}' for label, count in counts.items())}"
        for title, counts in totals.items()
        if counts
    )
    unit = "Patients, with privacy noise" if results.privacy else "Films"
    return f"{unit}: {parts or 'none shared'}. Groups too small to be shared are not counted."


def _performance(results: RunResults) -> str:
    test, (key, title) = results.test, lead_figure(results.task)
    rows = {"within the federation's sites": test.all} | {f"at {name}": row for name, row in test.external.items()}
    measured = [f"{with_interval(found)} {where}" for where, row in rows.items() if (found := estimate_in(row, key))]
    headline = f"AUROC, {title}: {'; '.join(measured)}. " if measured else ""
    subgroups = "and by subgroup are" if test.by or test.external_by else "are"
    return f"{headline}The figures by site {subgroups} above, with 95% intervals."


def _building(results: RunResults, settings: Settings) -> str:
    start = f"the model of run {results.earlier[-1].run}" if results.earlier else START_NAMES[results.start]
    method = f"{settings.strategy.name or settings.strategy.kind}, recipe {settings.recipe.name}"
    choice = f"by validation {results.kept_by}" if results.kept_by else "the last"
    return (
        f"{settings.model.backbone}, {settings.spec.hierarchy}, from {start}; "
        f"{'private gradient descent' if results.privacy else method}, seed {settings.seed}. "
        f"Round {results.kept_round} of {results.rounds} was kept ({choice}). config.yaml has every setting."
    )


def _imbalance(results: RunResults) -> str:
    used = listed(results.balancing) or "none in this job"
    return f"Methods: {used}. Probabilities are {'' if results.calibrated else 'not '}calibrated."


def _output(results: RunResults, settings: Settings) -> str:
    rule = settings.threshold
    aim = "the best F1" if isinstance(rule, str) else f"a sensitivity of {rule:g}"
    cuts = [
        f"{name} is called from {value:.3g}, set on validation films for {aim}."
        for name, value in results.thresholds.items()
    ]
    return " ".join(["A probability for each class.", *(cuts or ["No threshold is set."])])


def _losses(results: RunResults) -> str:
    files = f"Files left out: {film_flow(results).left_out.total():,}; “The films” gives the causes."
    if results.privacy:
        files = "Files left out are not reported under privacy."
    untested = f" Not tested: {_sites(results.untested)}." if results.untested else ""
    return f"{files} Nothing was imputed.{untested}"


def _development(results: RunResults, settings: Settings) -> list[Item]:
    spec = settings.spec
    cut = "cut to its lungs" if spec.preprocessing.lungs else "whole"
    looks = ""
    if results.extended_after:
        looks = f" The test films were also scored after round {listed(list(map(str, results.extended_after)))}."
    return [
        Item("9a", "Choice of predictors", "The film's pixels, and nothing else."),
        Item("12a", "Use of the data", f"Split at each site, by patient where ids exist; see item 21.{looks}"),
        Item("12b", "Handling of predictors", f"A grey film, {cut}, resized to {spec.preprocessing.side} pixels."),
        Item("12c", "Model building", _building(results, settings), "Why this model; any tuning before this run."),
        Item("15", "Model output", _output(results, settings), "Why this threshold."),
        Item("22", "Model specification", "The model folder: weights, model.json and the card.", "Terms of access."),
        Item("27a", "Poor input in use", "The predict command refuses unreadable files and warns of odd pictures."),
        Item("27b", "Users' part", "", "The expertise that users need."),
    ]


def _evaluation(results: RunResults) -> list[Item]:
    made_by = f" of run {results.earlier[-1].run}" if results.is_evaluation else ""
    return [
        Item("12f", "Updating, method", "None: every site tested the same model, calibration and threshold."),
        Item("12g", "How predictions were made", f"At each site, by cxrfed, from the model{made_by}."),
        Item("20c", "Development against evaluation data", _CLASSES_BY_SITE, "Demographics compared."),
        Item("24", "Updating, results", "Does not apply."),
    ]


def _always(results: RunResults, settings: Settings) -> list[Item]:
    test, classes = results.test, listed(results.classes, "or")
    work = "Evaluation" if results.is_evaluation else "Development and evaluation" if test.external else "Development"
    title = f" “{settings.study}”." if settings.study else ""
    source = "Synthetic phantoms, in the model or the test" if results.synthetic else "The sites' own films"
    subgroups = listed(list(dict.fromkeys([*test.by, *test.external_by])))
    fairness = f"None in training. Results are given by {subgroups}." if subgroups else "None, and no subgroup results."
    departures = [f"{name}: {part.left}." for name, part in results.contributions.items() if part.left]
    filters = [f"At {name}, only these: {site.dataset}." for name, site in results.data.items() if site.dataset]
    ending = ["The run was cancelled before its last round."] if results.cancelled else []
    found = results.verdict()
    return [
        Item("1", "Title", f"{work} of a classifier of chest films: {classes}.{title}", "The target population."),
        Item("2", "Abstract", "", "A summary."),
        Item("3a–c", "Background", "", "The clinical context, the intended use and users, known inequalities."),
        Item("4", "Objectives", f"{work}. {settings.purpose}"),
        Item("5a", "Sources of data", f"{source}.", "How they were gathered; representativeness."),
        Item("5b", "Dates", "", "When the films were taken. No date leaves a site."),
        Item("6a", "Setting", _setting(results), "Each site's place and kind of care."),
        Item(
            "6b–c",
            "Eligibility, treatments",
            " ".join(["Labelled frontal chest films.", *filters]),
            "Each site's criteria; treatments.",
        ),
        Item(
            "7",
            "Data preparation",
            "Every site ran the same checks: unreadable, lateral and repeated films, and patients in two splits.",
            "Any cleaning before that.",
        ),
        Item("8a–c", "Outcome", f"Each site's own label: {classes}.", "The reference standard, its readers, blinding."),
        Item("9b–c", "Predictors", "One film a prediction, read by no person.", "When and how films were taken."),
        Item("10", "Sample size", "All usable films at the sites; see item 21.", "Why that is enough."),
        Item("11", "Missing data", _losses(results)),
        Item("12d", "Heterogeneity, method", "Figures for each site; AUROC within sites, weighted by their sizes."),
        Item(
            "12e",
            "Measures",
            "AUROC, sensitivity, specificity, PPV, balanced accuracy"
            + ("" if results.privacy else ", AU-PRC, calibration error")
            + ", with intervals by patient.",
            "Clinical utility was not measured.",
        ),
        Item("13", "Class imbalance", _imbalance(results)),
        Item("14", "Fairness", fairness),
        Item("16", "Training against evaluation", _CLASSES_BY_SITE, "Other differences in setting."),
        Item("17", "Ethical approval", "", "The committee, and consent or its waiver."),
        Item(
            "18a–f",
            "Open science",
            f"Run {results.run}, by cxrfed {results.version}. The films stay at the sites.",
            "Funding, conflicts, protocol, registration, access to data and code.",
        ),
        Item("19", "Patient and public involvement", "", "Any, or that there was none."),
        Item(
            "20a–b",
            "Participants",
            " ".join(["“The films” has a flow chart, and the patients by site.", *departures]),
            "Demographics.",
        ),
        Item("21", "Numbers in each analysis", _numbers(results)),
        Item("23a", "Performance", _performance(results)),
        Item("23b", "Heterogeneity, results", " ".join(["See “Results by site”.", *found.elsewhere])),
        Item("25", "Interpretation", "", "What the results mean, for fairness too."),
        Item("26", "Limitations", " ".join([*found.warnings, *ending]), "Those of the sample and the labels."),
        Item("27c", "Next steps", "", "Further research."),
    ]


def tripod_items(results: RunResults, settings: Settings) -> list[Item]:
    """In the checklist's order. Items for development alone, or for evaluation alone, are there if they apply."""
    items = _always(results, settings)
    if not results.is_evaluation:
        items += _development(results, settings)
    if results.is_evaluation or results.test.external:
        items += _evaluation(results)
    return sorted(items, key=lambda item: (int(item.number.rstrip("abcdefg–")), item.number))
