"""Opening a model for a command."""

from pathlib import Path

from client.device import choose_device
from common.figures import SYNTHETIC
from common.models.folder import ModelRecord, load_model
from common.models.network import Classifier
from common.terminal import say


def open_model(folder: Path, device: str) -> tuple[Classifier, ModelRecord]:
    model, record = load_model(folder)
    if record.synthetic:
        say(SYNTHETIC)
    return model.to(choose_device(device)), record
