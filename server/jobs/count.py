"""The counting job: patients by class at each site, and what each could contribute to."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from cxrfed.common.config.settings import PACKAGED_BACKBONE, ModelSpec
from cxrfed.common.config.training import LocalTrainConfig
from cxrfed.common.models.network import Classifier
from cxrfed.common.protocol.messages import Code, CountPatients, PatientCounts, Plan, Study
from cxrfed.common.records.parts import holds_pairs
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Reason, explain
from cxrfed.server.jobs.run_folder import RunFolder, new_run_id


def _why_not(reason: Reason) -> str:
    if reason is Code.NEEDS_DP:
        return "its policy demands differential privacy, and a count is exact"
    return explain(reason)


def tabulate(spec: ModelSpec, counts: dict[str, PatientCounts], external: set[str]) -> dict[str, Any]:
    task = spec.task
    patients = {name: np.array(each.patients) for name, each in counts.items() if name not in external}
    pairs = {name: holds_pairs(spec, each) for name, each in patients.items()}
    sites = {
        name: {
            "patients": {
                label: number or (None if index in each.withheld else 0)
                for index, (label, number) in enumerate(zip(task.labels, each.patients))
                if label in task.classes or number or index in each.withheld
            },
            "min_patients": each.min_patients,
            "evaluate_only": name in external,
            "datasets": list(each.datasets),
        }
        for name, each in counts.items()
    }
    return {
        "classes": task.names,
        "sites": sites,
        "could_teach": {
            task.classes[index]: [name for name, each in patients.items() if (task.class_sides(index) @ each).all()]
            for index in task.named
        },
        "distinctions": {
            pair.title: [name for name in pairs if pairs[name][index]] for index, pair in enumerate(task.pairs)
        },
    }


@dataclass(frozen=True)
class CountJob:
    model: Classifier  # no site is sent it

    @classmethod
    def of(cls, folder: RunFolder) -> "CountJob":
        return cls(Classifier(ModelSpec(PACKAGED_BACKBONE, folder.settings.task)))

    def plan(self, folder: RunFolder) -> Plan:
        """Each count is a study of its own, unless a site has yet to decide on the last."""
        settings, record = folder.settings, folder.record()
        last = folder.read_metrics() if folder.finished else {}
        if last.get("run") == record.id and not last["awaiting_approval"]:
            record = dataclasses.replace(record, id=new_run_id())
            folder.save_record(record)
        study = Study(settings.study, settings.purpose, "count", dataset=settings.dataset)
        return Plan(record.id, self.model.spec, LocalTrainConfig(), seed=0, study=study)

    def run(self, federation: Federation, folder: RunFolder) -> None:
        federation.progress.begin("counting")
        replies = federation.query(CountPatients(federation.plan), federation.roster.members().keys())
        failures = dict(sorted(replies.failures.items()))
        folder.finish(
            {
                "run": federation.plan.run,
                **tabulate(self.model.spec, dict(sorted(replies.ok.items())), federation.roster.external),
                "uncounted": {name: _why_not(reason) for name, reason in failures.items()},
                "awaiting_approval": [name for name, why in failures.items() if why is Code.AWAITING_APPROVAL],
            }
        )
