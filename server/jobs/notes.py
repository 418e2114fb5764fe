"""What a run's results leave out, in words."""

from cxrfed.common.figures import listed
from cxrfed.common.metrics.summary import Figures
from cxrfed.common.protocol.messages import Plan
from cxrfed.server.jobs.checkpoint import RunHistory
from cxrfed.server.jobs.groups import SiteResults


def _classes_left_out(whole: Figures) -> list[str]:
    left_out, score = whole.calls.left_out(whole.films), whole.balanced_accuracy()
    if not (left_out and whole.films.any()):
        return []
    note = f"No training site's test results cover {listed(left_out, 'or')}, so their accuracies leave that out."
    if score:
        counted = len(whole.calls.balanced_groups(whole.films))
        note += (
            f" If it is always missed, balanced accuracy is {score.value * counted / (counted + len(left_out)):.2f}."
        )
    return [note]


def _pooling_gaps(whole: Figures, plan: Plan) -> list[str]:
    if plan.privacy.on:
        return ["Under differential privacy the scores of different sites are not compared, so there are no curves."]
    task = whole.task
    lacking = [
        task.classes[index]
        for index in whole.calls.pooled
        if (task.class_sides(index) @ whole.films).all() and not whole.auroc(index)
    ]
    cause = "a site dropped out of the sum"
    if plan.min_contributors > 1:
        cause = "too few sites hold it, or its rivals, for a secure sum to hide their scores"
    return [f"AUROC and curves over all sites are withheld for {listed(lacking)}: {cause}."] if lacking else []


def notes_on_results(test: SiteResults, plan: Plan) -> list[str]:
    notes = _classes_left_out(test.together.metrics)
    for site, group in (test.sites | test.external).items():
        if group.withheld:
            notes.append(
                f"{site} withheld results for {listed(group.withheld)}, so that no group is of too few patients."
            )
    notes += [f"{site} was not tested: {why}." for site, why in test.untested.items()]
    return notes + _pooling_gaps(test.together.metrics, plan)


def notes_on_patient_ids(history: RunHistory) -> list[str]:
    if not (sites := sorted(name for name, each in history.descriptions.items() if not each.knows_patients)):
        return []
    return [
        f"Some films at {listed(sites)} have no patient id, so each of those counts as a patient. One person may then "
        "be in both training and test, which makes results look better and intervals narrower than they are."
    ]


def notes_on_kept_round(history: RunHistory) -> list[str]:
    later = history.rounds[history.kept_round :]
    if not later:
        return []
    kept = f"Round {history.kept_round}" if history.kept_round else "The model that the run started from"
    unjudged = [line for line in later if not line.get("val_by_site")]
    absent = sorted({name for line in unjudged for name in line["missed"]})
    causes = ["did worse on the validation films"] if len(unjudged) < len(later) else []
    if unjudged:
        causes.append(f"could not be validated{f' without {listed(absent)}' if absent else ''}")
    return [f"{kept} was kept, since the later rounds {listed(causes, 'or')}."]
