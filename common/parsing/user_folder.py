"""A user's own Hydra folder, given as `config_dir=DIR`."""

import json
import os
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from cxrfed.common.errors import InputError


def check_folder(folder: Path, ours: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"{folder}: is not a folder. Give config_dir= one with files such as recipe/mine.yaml.")
    for file in sorted(folder.glob("*/*.yaml")):
        if (ours / file.relative_to(folder)).exists():
            raise InputError(f"{file}: has the name of one of cxrfed's own, which would hide it. Rename it.")


def base_settings(folder: Path) -> tuple[list[str], dict[str, Any]]:
    """Of the folder's config.yaml, if it has one: its choices from groups as words, and its other values."""
    file = folder / "config.yaml"
    try:
        values: Any = OmegaConf.to_container(OmegaConf.load(file), resolve=True) if file.exists() else {}
        choices = [each for each in values.pop("defaults", []) if each != "_self_"]
        # YAML reads a bare `off` as false.
        words = [f"{group}={name or 'off'}" for each in choices for group, name in each.items()]
    except (OmegaConfBaseException, YAMLError, AttributeError, TypeError, UnicodeError) as error:
        raise InputError(f"{file}: is not a Hydra file of settings ({error}). Correct it.") from error
    return words, values


def as_word(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str | os.PathLike) else json.dumps(value, ensure_ascii=False)}"
