"""A run's facts, by the items of the TRIPOD+AI checklist (Collins et al., 2024, doi:10.1136/bmj-2023-078378)."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from cxrfed.common.figures import figure, lead_figure, listed
from cxrfed.common.models.lineage import START_NAMES
from cxrfed.common.verdict import of_run
from cxrfed.server.report.results import Results

_CLASSES_BY_SITE = "“The films” gives each site's classes."


@dataclass(frozen=True)
class Item:
    number: str
    topic: str
    known: str = ""
    to_add: str = ""  # what only the authors can say


def _sites(names: Any) -> str:
    return listed(list(names)) or "no site"


def _films(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {label}" for label, count in counts.items()) or "none"


def _numbers(results: Results) -> str:
    metrics = results.metrics
    unit = "Patients, with privacy noise" if results.guarantee else "Films"
    inside = [held for name, held in metrics["data"].items() if name not in metrics["test"]["external"]]
    parts = []
    for split, title in () if results.evaluated else (("train", "training"), ("val", "validation")):
        if counts := sum((Counter(held["films"][split]) for held in inside), Counter[str]()):
            parts.append(f"{title} {_films(counts)}")
    for title, rows in (("test", [metrics["test"]["all"]]), ("external", metrics["test"]["external"].values())):
        tested = (Counter(dict(zip(row["confusion_rows"], map(sum, row["confusion"])))) for row in rows)
        if counts := sum(tested, Counter[str]()):
            parts.append(f"{title} {_films(counts)}")
    return f"{unit}: {'; '.join(parts) or 'none shared'}. Groups too small to be shared are not counted."


def _performance(results: Results) -> str:
    test, (key, title) = results.metrics["test"], lead_figure(results.settings.task)
    rows = [
        ("within the training sites", test["all"]),
        *((f"at {name}", row) for name, row in test["external"].items()),
    ]
    measured = [f"{' '.join(figure(row, key))} {where}" for where, row in rows if row[key] is not None]
    headline = f"AUROC, {title}: {'; '.join(measured)}. " if measured else ""
    subgroups = "and by subgroup are" if test["by"] or test["external_by"] else "are"
    return f"{headline}The figures by site {subgroups} above, with 95% intervals."


def _building(results: Results) -> str:
    settings, history = results.settings, results.history
    recipe = settings.recipe
    start = f"the model of run {history.earlier[-1].run}" if history.earlier else START_NAMES[results.start]
    method = "private gradient descent" if results.guarantee else f"{settings.strategy.name or settings.strategy.kind}"
    choice = "the last" if results.guarantee or not recipe.validate else f"by validation {recipe.keep_by}"
    return (
        f"{settings.model.backbone}, {settings.spec.hierarchy}, from {start}; {method}, "
        f"recipe {recipe.name}, seed {settings.seed}. Round {history.best_round} of {len(history.rounds)} "
        f"was kept ({choice}). config.yaml has every setting."
    )


def _imbalance(results: Results) -> str:
    recipe = results.settings.recipe
    methods = ["each site's class shares were added to the logits in training"] * recipe.within_site
    methods += ["classes were weighted in the loss"] * (recipe.class_weights or bool(results.guarantee))
    methods += [f"films were resampled ({recipe.training_set})"] * (recipe.training_set != "raw")
    used = "none in this job" if results.evaluated else listed(methods) or "none"
    return f"Methods: {used}. Probabilities are {'' if results.decision.calibrated else 'not '}calibrated."


def _output(results: Results) -> str:
    rule = results.settings.threshold
    aim = "the best F1" if isinstance(rule, str) else f"a sensitivity of {rule:g}"
    cuts = [
        f"{name} is called from {value:.3g}, set on validation films for {aim}."
        for name, value in results.decision.thresholds.items()
    ]
    return " ".join(["A probability for each class.", *(cuts or ["No threshold is set."])])


def _losses(results: Results) -> str:
    left_out = sum(held["left_out"] for held in results.metrics["data"].values())
    files = (
        "Files left out are not reported under privacy"
        if results.guarantee
        else f"At most {left_out:,} files were left out"
    )
    untested = f" Not tested: {_sites(results.test.untested)}." if results.test.untested else ""
    return f"{files} (unreadable, repeated or unlabelled); nothing was imputed.{untested}"


def _development(results: Results) -> dict[str, Item]:
    spec, history = results.plan.model, results.history
    cut = "cut to its lungs" if spec.preprocessing.lungs else "whole"
    looks = ""
    if history.extended_after:
        looks = f" The test films were also scored after round {listed(list(map(str, history.extended_after)))}."
    items = [
        Item("9a", "Choice of predictors", "The film's pixels, and nothing else."),
        Item("12a", "Use of the data", f"Split at each site, by patient where ids exist; see item 21.{looks}"),
        Item("12b", "Handling of predictors", f"A grey film, {cut}, resized to {spec.preprocessing.side} pixels."),
        Item("12c", "Model building", _building(results), "Why this model; any tuning before this run."),
        Item("15", "Model output", _output(results), "Why this threshold."),
        Item("22", "Model specification", "The model folder: weights, model.json and the card.", "Terms of access."),
        Item("27a", "Poor input in use", "The predict command refuses unreadable files and warns of odd pictures."),
        Item("27b", "Users' part", "", "The expertise that users need."),
    ]
    return {item.number: item for item in items}


def _evaluation(results: Results) -> dict[str, Item]:
    made_by = f" of run {results.evaluated.run}" if results.evaluated else ""
    items = [
        Item("12f", "Updating, method", "None: every site tested the same model, calibration and threshold."),
        Item("12g", "How predictions were made", f"At each site, by cxrfed, from the model{made_by}."),
        Item("20c", "Development against evaluation data", _CLASSES_BY_SITE, "Demographics compared."),
        Item("24", "Updating, results", "Does not apply."),
    ]
    return {item.number: item for item in items}


def _always(results: Results) -> dict[str, Item]:
    settings, metrics, test = results.settings, results.metrics, results.metrics["test"]
    classes, external = listed(settings.task.names, "or"), test["external"]
    work = "Evaluation" if results.evaluated else "Development and evaluation" if external else "Development"
    title = f" “{settings.study}”." if settings.study else ""
    source = "Synthetic phantoms, in the model or the test" if results.synthetic else "The sites' own films"
    subgroups = listed(list(dict.fromkeys([*test["by"], *test["external_by"]])))
    fairness = f"None in training. Results are given by {subgroups}." if subgroups else "None, and no subgroup results."
    departures = [f"{name}: {part['left']}." for name, part in metrics["contributions"].items() if part["left"]]
    ending = ["The run was cancelled before its last round."] * results.history.cancelled
    found = of_run(metrics)
    items = [
        Item("1", "Title", f"{work} of a classifier of chest films: {classes}.{title}", "The target population."),
        Item("2", "Abstract", "", "A summary."),
        Item("3a–c", "Background", "", "The clinical context, the intended use and users, known inequalities."),
        Item("4", "Objectives", f"{work}. {settings.purpose}"),
        Item("5a", "Sources of data", f"{source}.", "How they were gathered; representativeness."),
        Item("5b", "Dates", "", "When the films were taken. No date leaves a site."),
        Item(
            "6a",
            "Setting",
            f"Tested at sites that trained it: {_sites(test['sites'])}. External: {_sites(external)}.",
            "Each site's place and kind of care.",
        ),
        Item("6b–c", "Eligibility, treatments", "Labelled frontal chest films.", "Each site's criteria; treatments."),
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
            + ("" if results.guarantee else ", AU-PRC, calibration error")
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
            f"Run {results.plan.run}, by cxrfed {metrics['version']}. The films stay at the sites.",
            "Funding, conflicts, protocol, registration, access to data and code.",
        ),
        Item("19", "Patient and public involvement", "", "Any, or that there was none."),
        Item("20a–b", "Participants", " ".join([_CLASSES_BY_SITE, *departures]), "A flow chart; demographics."),
        Item("21", "Numbers in each analysis", _numbers(results)),
        Item("23a", "Performance", _performance(results)),
        Item(
            "23b",
            "Heterogeneity, results",
            " ".join(["See “Results by site”.", *found.elsewhere]),
        ),
        Item("25", "Interpretation", "", "What the results mean, for fairness too."),
        Item("26", "Limitations", " ".join([*found.warnings, *ending]), "Those of the sample and the labels."),
        Item("27c", "Next steps", "", "Further research."),
    ]
    return {item.number: item for item in items}


def tripod_items(results: Results) -> list[Item]:
    """In the checklist's order. Items for development alone, or for evaluation alone, are there if they apply."""
    items = _always(results)
    if not results.evaluated:
        items |= _development(results)
    if results.evaluated or results.test.external:
        items |= _evaluation(results)
    return sorted(items.values(), key=lambda item: (int(item.number.rstrip("abcdefg–")), item.number))
