"""Putting requests to a hospital in this process."""

from dataclasses import replace

import torch

from cxrfed.client.answers.responder import Responder
from cxrfed.client.answers.site_context import HospitalContext
from cxrfed.client.hospital import Hospital
from cxrfed.client.oversight.ledger import Ledger
from cxrfed.client.state import StateFolder
from cxrfed.common.config.settings import Simulation
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.protocol.messages import CountPatients, Plan, Study, Train, Weights
from cxrfed.common.protocol.vector import Layout, to_vector
from cxrfed.server.jobs.pretrained import starting_model
from tests.scored import FINDINGS
from tests.support import PLAN, TINY, save_film

WITH_FINDINGS = f"findings=[{','.join(FINDINGS.findings)}]"


def write_findings(folder, marks, patients=None):
    """A site of training films. `marks` is [film, finding]: 1 for present, 0 for absent and -1 for unknown."""
    rows = [["file", "patient_id", "split", *FINDINGS.findings]]
    for number, own in enumerate(marks):
        patient = number if patients is None else patients[number]
        rows.append([save_film(folder / f"{number}.png", number).name, f"p{patient}", "train", *map(str, own)])
    (folder / "labels.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    return folder


class Given(HospitalContext):
    """A site folder with a given policy, which allows unmasked updates, and a state folder and ledger of its own."""

    def __init__(self, folder, state, policy):
        super().__init__(Hospital(StateFolder(state / f"{folder.name}.state"), folder))
        self.folder, self.state, self.given = folder, state, policy

    def policy(self):
        return replace(self.given or super().policy(), allow_unmasked_updates=True)

    def run_folder(self, run):
        return self.state / f"{self.folder.name}-{run}"

    def ledger(self, run, policy):
        return Ledger(self.state / f"{self.folder.name}.ledger", policy.epsilon_limit)


def counted(folder, state, *words, train=False):
    """The hospital's answer to a count. With `train`, a run then uses those patients."""
    settings, context = (
        parse_settings(Simulation, [*TINY, *words]),
        HospitalContext(Hospital(StateFolder(state), folder)),
    )
    plan = replace(PLAN, model=settings.spec, study=Study(job="count", dataset=settings.dataset))
    counts = Responder(folder.name, context, torch.device("cpu")).answer(CountPatients(plan))
    if train:
        context.note_training(plan.run)
    return counts


def hospital_at(folder, state, policy=None, device="cpu"):
    context = Given(folder, state, policy)
    context.ledger("", context.policy()).create()
    return Responder(folder.name, context, torch.device(device))


class Visit:
    def __init__(self, folder, *words, policy=None, run=0, state=None):
        settings, state = parse_settings(Simulation, [*TINY, "device=cpu", *words]), state or folder.parent
        self.model = starting_model(settings).freeze(settings.trainable)
        self.layout = Layout(self.model)
        secure = settings.secure_aggregation is True
        self.plan = Plan(
            f"20260101-000000-{run:08}",
            settings.spec,
            settings.recipe.local,
            0,
            settings.rounds,
            settings.privacy,
            secure,
            min_contributors=3 if secure else 1,
            frozen=self.model.frozen_digests(),
        )
        self.weights = Weights(self.layout.digest, to_vector(self.model))
        self.answer = hospital_at(folder, state, policy, settings.device).answer
        for stage in self.model.stages if self.plan.frozen else ():
            Given(folder, state, policy).frozen_weights().put(stage.frozen_vector())
        self.ledger = Ledger(state / f"{folder.name}.ledger")

    def training(self, number=1):
        return Train(self.plan, self.weights, number, 1e-3, (1.0,) * len(self.plan.model.task.labels))

    def train(self, number=1):
        return self.answer(self.training(number))

    def change(self):
        return self.train().weights.vector - self.weights.vector
