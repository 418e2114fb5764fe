"""Models that rank phantoms fairly well without a run: a last layer fitted to a random backbone's features."""

from functools import cache

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression

from cxrfed.client.images.decode import prepare
from cxrfed.common.config.settings import ModelSpec, Preprocessing
from cxrfed.common.metrics.calibration import base_rates, scaling
from cxrfed.common.models.folder import save_model
from cxrfed.common.models.network import Classifier
from cxrfed.common.records.metadata import Judgement, ModelMetadata, Verdict
from cxrfed.common.task.catalogue import default_task, task_of_findings
from tests.support import film

COVID, FINDINGS = default_task(), task_of_findings(["mass", "nodule"])  # the phantoms' two kinds of lesion
PREPROCESSING = Preprocessing(32)
phantom = cache(film)


def _network(task):
    torch.manual_seed(0)
    return Classifier(ModelSpec("test_efficientnet", task, preprocessing=PREPROCESSING, head="linear"))


@cache
def _fitted():
    """The weights of a flat model of the three kinds of phantom."""
    kinds, model = np.arange(240) % 3, _network(COVID)
    pixels = [prepare(Image.fromarray(film(10_000 + n, kind)), PREPROCESSING) for n, kind in enumerate(kinds)]
    films, stage = torch.tensor(np.array(pixels))[:, None] / 255, model.stages[0]
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([films], stage)
        features = stage.features(films).numpy()
        mean, spread = features.mean(axis=0), features.std(axis=0) + 1e-3
        fit = LogisticRegression(C=0.05).fit((features - mean) / spread, kinds)
        stage.head.fc3.weight.copy_(torch.tensor(fit.coef_ / spread))
        stage.head.fc3.bias.copy_(torch.tensor(fit.intercept_ - fit.coef_ @ (mean / spread)))
    return model.state_dict()


def fitted_model(folder, task=COVID, unsupported=(), shift=0.0, **facts):
    """`unsupported` numbers the pairs that it does not tell apart. `shift` makes it see more disease in every film."""
    model, rates = _network(task), base_rates(np.zeros(len(task.labels)), task)
    rows = [0, 1, 0, 2] if task.findings else [0, 1, 2]
    model.load_state_dict({name: each[rows] if ".fc3." in name else each for name, each in _fitted().items()})
    model.stages[0].head.fc3.bias.data += shift * torch.tensor(rows).bool()
    verdicts = [Judgement(Verdict.UNSUPPORTED if n in unsupported else Verdict.SUPPORTED) for n in range(2)]
    scalings = tuple(scaling(task, question, rates, verdicts, offsets=None) for question in range(2))
    facts = {"scalings": scalings, "base_rates": tuple(rates), "run": "run", "synthetic": True} | facts
    save_model(model, folder, ModelMetadata(**facts))
    return folder


def phantom_site(folder, counts, first=0, task=COVID):
    """Each film is a patient's only one, and is named by its number. With no task, there are no labels."""
    kinds = [kind for kind, count in enumerate(counts) for _ in range(count)]
    folder.mkdir(parents=True, exist_ok=True)
    for number, kind in enumerate(kinds, first):
        Image.fromarray(phantom(number, kind)).save(folder / f"{number}.png", compress_level=1)
    if task:
        words = ("no finding", *task.findings) if task.findings else task.classes
        rows = (f"{number}.png,{words[kind]},p{number}\n" for number, kind in enumerate(kinds, first))
        (folder / "labels.csv").write_text("file,label,patient_id\n" + "".join(rows))
    return folder
