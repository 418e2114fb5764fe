"""The settings that a model folder fixes for a job that starts from it."""

import json
from pathlib import Path
from typing import Any

from cxrfed.common.errors import InputError
from cxrfed.common.records.migrations import upgraded_model


def settings_of_model(folder: Path) -> dict[str, Any]:
    """By dotted name. They stand wherever the command gives no other value."""
    try:
        record = upgraded_model(json.loads((folder / "model.json").read_bytes()))
        preprocessing = record["preprocessing"]
        margin = preprocessing.get("margin", 0)
        values = {
            "model.backbone": record["backbone"],
            "model.side": preprocessing["side"] - 2 * margin,
            "model.head": record.get("head", "x"),
            "model.config": record.get("config", ""),
            "model.lora": record.get("lora", 0),
            "task": record["task"],
            "hierarchy": record["hierarchy"],
            "recipe.crop": preprocessing["crop"],
            "recipe.lung_crop": bool(preprocessing.get("lungs")),
        }
        if margin:
            values["recipe.augmentation"] = "crop"
        if (start := (record.get("provenance") or {}).get("start")) in ("cxr", "random"):
            values["model.weights"] = start
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{folder}: holds no model that can be read. Give a run's whole `model` folder, such as runs/first/model."
        ) from error
    return values
