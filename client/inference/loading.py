"""The model folders that a command reads and writes."""

import logging
from pathlib import Path

from cxrfed.client.device import choose_device
from cxrfed.common.errors import InputError
from cxrfed.common.figures import SYNTHETIC
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.storage import is_vacant

log = logging.getLogger(__name__)


def open_model(folder: Path, device: str) -> SavedModel:
    model, record = load_model(folder)
    if record.synthetic:
        log.info(SYNTHETIC)
    return SavedModel(model.to(choose_device(device)), decision=record)


def check_new_folder(out: Path) -> None:
    if not is_vacant(out):
        raise InputError(f"{out}: already exists, and was not changed. Choose another --out.")
