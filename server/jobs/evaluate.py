"""The evaluation job: an existing model, tested at the sites as it is."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

from cxrfed.common.config.settings import Trainable
from cxrfed.common.config.training import LocalTrainConfig
from cxrfed.common.errors import Failure, InputError
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.network import Classifier
from cxrfed.common.protocol.messages import Description, Evaluate, Plan, Weights
from cxrfed.common.protocol.vector import to_vector
from cxrfed.common.records.metadata import ModelRecord
from cxrfed.common.terminal import duration
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Cause, Reason, explain
from cxrfed.server.jobs.checkpoint import RunHistory
from cxrfed.server.jobs.continuation import ancestry, study_of
from cxrfed.server.jobs.final_test import KnownFilms, final_test
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.jobs.start import check_private_test
from cxrfed.server.report.run_report import write_run_report

log = logging.getLogger(__name__)

_ASK_AGAIN_SECONDS = 20.0


def _holds_patients_back(description: Description) -> bool:
    return description.trains or any(description.films[0]) or bool(description.withheld[0])


def _none_tested(reasons: dict[str, str]) -> Failure:
    lines = (f"{name} was not tested: {why}." for name, why in sorted(reasons.items()))
    return Failure(*lines, "No site was tested. Correct that, and give the same command.")


def _gather(federation: Federation, deadline: float) -> dict[str, Reason]:
    """While no client at all is connected, it waits for one until the deadline."""
    clock = federation.clock
    until = clock.now() + deadline
    while True:
        absent = federation.gather()
        if federation.roster.described:
            return absent
        if set(absent.values()) != {Cause.OFFLINE} or clock.now() > until:
            raise _none_tested({name: explain(why) for name, why in absent.items()})
        federation.progress.wait_until(absent, until - clock.now())
        log.info(f"Waiting for at most {duration(until - clock.now())} more until one connects. Start their clients.")
        clock.sleep(min(_ASK_AGAIN_SECONDS, until - clock.now()))


@dataclass(frozen=True)
class EvaluateJob:
    model: Classifier
    record: ModelRecord
    deadline: float

    @classmethod
    def of(cls, folder: RunFolder, deadline: float) -> "EvaluateJob":
        path = Path(folder.settings.init or ".")
        model, record = load_model(path)
        if folder.begun and (earlier := folder.record().earlier) and earlier[-1].sha256 != record.sha256:
            raise InputError(f"{folder.path}: tests the model that {path} held before. Choose another `out`.")
        return cls(model, record, deadline)

    def plan(self, folder: RunFolder) -> Plan:
        """The sites' scores are added securely if they were in the model's own run."""
        settings, provenance, earlier = folder.settings, self.record.provenance, ancestry(self.record)
        run = dataclasses.replace(folder.record(secure=bool(provenance and provenance.secure)), earlier=earlier)
        folder.save_record(run)
        study = study_of(settings, "evaluate", earlier)
        recipe = LocalTrainConfig(train="head")  # so that a site uses any backbone and features that it holds
        return Plan(
            run=run.id,
            model=self.record.spec,
            recipe=recipe,
            seed=0,
            privacy=settings.privacy,
            secure=run.secure,
            study=study,
            min_contributors=1 + run.secure,
            frozen=self.model.freeze(Trainable.of(recipe, settings.privacy)).frozen_digests(),
        )

    def run(self, federation: Federation, folder: RunFolder) -> None:
        if folder.finished:
            return
        settings, record, roster = folder.settings, self.record, federation.roster
        history = roster.enrolment = RunHistory(earlier=list(ancestry(record)))
        federation.progress.begin("waiting for the sites")
        roster.training_sites = set()
        absent = _gather(federation, self.deadline)
        roster.training_sites = set(federation.plan.study.trained_at)
        roster.training_sites |= {name for name, each in roster.descriptions.items() if _holds_patients_back(each)}

        check_private_test(federation)
        federation.progress.begin("testing")
        weights = Weights(federation.layout.digest, to_vector(self.model))
        request = Evaluate(federation.plan, weights, "test", decision=record.decision)
        if setter := record.adaptation or record.provenance:
            settings = dataclasses.replace(settings, threshold="f1" if settings.privacy.on else setter.threshold_rule)
        results, scores = final_test(settings, request, federation, history, KnownFilms(record.synthetic), absent)
        if not results.test.by_site:
            raise _none_tested(results.untested)
        write_run_report(folder.path, results, settings, [], scores)
        folder.finish(results)
