"""What a run's results leave out, in words."""

from cxrfed.common.config.settings import Settings
from cxrfed.common.figures import listed
from cxrfed.common.labels import focus_class, label_names
from cxrfed.common.metrics.summary import balanced_labels, classes_left_out
from cxrfed.common.metrics.thresholds import wants_threshold
from cxrfed.common.models.metadata import OperatingPoint
from cxrfed.common.protocol.messages import Plan
from cxrfed.common.protocol.sums import MIN_SECURE_SITES
from cxrfed.server.report.groups import Group, SiteResults


def _classes_left_out(whole: Group) -> list[str]:
    left_out, score = classes_left_out(whole.films, whole.classes), whole.metrics.balanced_accuracy()
    if not (left_out and whole.films.any()):
        return []
    note = f"No training site's test results cover {listed(left_out, 'or')}, so their accuracies leave that out."
    if score:
        counted = len(balanced_labels(whole.films, whole.classes))
        note += (
            f" If it is always missed, balanced accuracy is {score.value * counted / (counted + len(left_out)):.2f}."
        )
    return [note]


def _pooling_gaps(test: SiteResults, plan: Plan) -> list[str]:
    if plan.privacy.on:
        return ["Under differential privacy the scores of different sites are not compared, so there are no curves."]
    whole = test.together
    lacking = [
        name
        for index, name in enumerate(whole.classes)
        if whole.has_both_sides(index) and not whole.pooled_auroc(index)
    ]
    if not lacking:
        return []
    cause = "a site dropped out of the sum"
    if plan.secure:
        cause = f"a secure sum needs {MIN_SECURE_SITES} sites with a class and {MIN_SECURE_SITES} with its rivals"
    return [f"AUROC and curves over all sites are withheld for {listed(lacking)}: {cause}."]


def notes_on_results(test: SiteResults, plan: Plan) -> list[str]:
    notes = _classes_left_out(test.together)
    names = label_names(plan.model.classes)
    for site, group in (test.sites | test.external).items():
        if group.withheld:
            labels = listed([names[label] for label in group.withheld])
            notes.append(f"{site} withheld its results for {labels}: too few patients.")
    notes += [f"{site} was not tested: {why}." for site, why in test.untested.items()]
    return notes + _pooling_gaps(test, plan)


def notes_on_threshold(settings: Settings, plan: Plan, decision: OperatingPoint) -> list[str]:
    if plan.privacy.on or decision.thresholds or not wants_threshold(plan.model, settings.threshold, decision):
        return []
    who = f"fewer than {MIN_SECURE_SITES} sites, which a secure sum cannot hide," if plan.secure else "no site"
    focus = focus_class(settings.classes)
    cause = f"{who} had validation results both with and without {focus}"
    if settings.threshold == "f1" and len(settings.classes) > 2:
        cause += ", or too few healthy films stood beside those with it"
    return [f"No threshold is set: {cause}."]
