"""From a command line's SETTING=VALUE words to checked settings."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from cxrfed import configs
from cxrfed.common.complaints import closest, complaints
from cxrfed.common.config.migrations import read_stored_settings
from cxrfed.common.config.settings import NAMED_WEIGHTS, OPERATIONAL, PACKAGED_BACKBONE, Settings
from cxrfed.common.config.training import PLAIN_FEDAVG
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.fields import HF
from cxrfed.common.parsing.initial import settings_of_model
from cxrfed.common.parsing.user_folder import as_word, base_settings, check_folder
from cxrfed.common.storage import to_plain, type_adapter
from cxrfed.common.task.catalogue import asks_the_same, choose_task, default_task_name
from cxrfed.common.task.task import Task

S = TypeVar("S", bound=Settings)
CONFIGS = Path(configs.__file__).parent
# Taken as typed: Hydra's grammar would stumble over the commas, brackets and accents of real paths and names.
_AS_TYPED = ("data", "external", "out", "state", "init", "model.weights", "partition.column", "study", "purpose")
# Where the starting weights change the default recipe.
_BY_WEIGHTS: dict[str, dict[str, Any]] = {
    "cxr": {
        "rounds": 6,
        "recipe.learning_rate": 5e-4,
        "recipe.head_rate": 1.0,
        "recipe.augmentation": "toned",
    },
    # Random weights and their statistics hold nothing that is worth freezing.
    "random": {"recipe.frozen_stages": 0, "recipe.freeze_statistics": False},
}
# And where an encoder that knows far more than the films can teach it does, by `recipe.train`.
_FOR_AN_ENCODER: dict[str, dict[str, Any]] = {
    "head": {"model.head": "linear", "recipe.learning_rate": 1e-3, "recipe.head_rate": 1.0},
    "lora": {"model.head": "linear", "recipe.learning_rate": 1e-3, "recipe.head_rate": 1.0, "rounds": 4},
    "all": {"model.head": "linear", "recipe.learning_rate": 2e-5, "recipe.head_rate": 50.0, "rounds": 4},
}
_LORA_RANK = 8
_OPTIONS = ("strategy.options", "recipe.options")
TASK_WORDS = ("task", "classes", "findings", "healthy")
# Private training has a schedule and rates of its own. Of the recipe it uses only these.
_OF_A_PRIVATE_RECIPE = ("name", "within_site", "crop", "lung_crop", "validate", "train")
_parser = cache(OverridesParser.create)


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def named_backbone(name: str) -> str:
    """The timm name behind a short one such as `b0`."""
    files = {file.stem: file for file in (CONFIGS / "model").glob("*.yaml")}
    return OmegaConf.load(files[name]).backbone if name in files else name


def parse_settings(
    kind: type[S], words: Sequence[str], problems: Problems | None = None, task: Task | None = None
) -> S:
    """With `problems`, unknown settings are added to it, so the caller can check its other input before it stops.

    `task` stands where neither the words nor a model to start from name one.
    """
    found = problems or Problems()
    known = [key for key, _ in flatten(to_plain(kind())) if not key.startswith("task.")]
    known += [*_OPTIONS, *TASK_WORDS]
    user_folder, words = _with_user_folder(words)
    overrides, typed = [], dict[str, Any]()
    for word in words:
        key, _, value = word.lstrip("+").partition("=")
        with found:
            if key in ("model", "model.backbone"):
                typed.pop("model.backbone", None)
            if key in ("model", "model.backbone") and value.strip("'\"").startswith(HF):
                typed["model.backbone"] = value.strip("'\"")
            elif key in ("classes", "findings") and value:
                typed[key] = _names(key, value)
            elif key in (*_AS_TYPED, *TASK_WORDS) and key in known and value:
                typed[key] = _as_typed(key, value)
            else:
                overrides += _override(key, value, known, user_folder)
    # Hydra refuses a group that is chosen twice. As with any other setting, the last word holds.
    by_key = {override.lstrip("+").partition("=")[0]: override for override in overrides}
    try:
        values = _values(list(by_key.values()), user_folder)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(*found.lines, f"settings: {' '.join(str(error).split())}") from error
    named = {"name": by_key.get("recipe", "").removeprefix("recipe=")}
    values["recipe"] = PLAIN_FEDAVG | named | values.get("recipe", {})
    for key, text in typed.items():
        _assign(values, key, text)
    given = by_key.keys() | typed.keys()
    try:
        values["task"] = _task(values, "task" in typed, user_folder)
    except InputError as error:
        raise InputError(*found.lines, *error.lines) from error
    if not given.isdisjoint(TASK_WORDS):
        given = given - set(TASK_WORDS) | {"task"}
    elif task:
        values["task"] = task
    resumes = "out" in typed and Path(typed["out"], "config.yaml").is_file()
    if "init" in typed and not resumes:
        for key, value in settings_of_model(Path(typed["init"])).items():
            if key not in given and not (key.startswith("model.") and "model" in given):
                _assign(values, key, value)
    _fit_defaults_to_model(values, given, found)
    if "out" in typed:
        values = _over_stored(Path(typed["out"], "config.yaml"), kind, values, given)
    try:
        settings = type_adapter(kind).validate_python(values)
    except ValidationError as error:
        raise InputError(*found.lines, *complaints(error)) from error
    if settings.privacy.on and not resumes:
        found.lines += _unused_in_private(given)
        if "recipe.train" in given and settings.recipe.train != settings.privacy.train:
            found.lines.append("recipe.train: with privacy=dp, privacy.train says what is trained. Leave it out.")
    if problems is None:
        found.raise_any()
    return settings


def _task(values: dict[str, Any], is_named: bool, user_folder: Path | None) -> Task:
    """Takes the shorthands out of `values`."""

    def names(key: str) -> list[str] | None:
        found = values.pop(key, None)
        return None if found is None else list(map(str, found if isinstance(found, list) else [found]))

    # A user's recipe may name one too.
    name = str(values["task"]) if is_named or values["task"] != default_task_name() else None
    healthy = str(values.pop("healthy", ""))
    return choose_task(name, names("classes"), names("findings"), healthy, user_folder)


def _names(key: str, text: str) -> list[str]:
    """As typed. Hydra would read the classes 01 and true as 1 and True, and refuse accents."""
    with suppress(yaml.YAMLError, RecursionError):
        names = yaml.load(text if text.startswith("[") else f"[{text}]", yaml.BaseLoader)
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return names
    raise InputError(f"{key}={text}: cannot be read. Write a list of names, as in {key}=[a,b].")


def _unused_in_private(given: set[str]) -> list[str]:
    recipe = {key for key in given if key.startswith("recipe.")} - {f"recipe.{name}" for name in _OF_A_PRIVATE_RECIPE}
    return [
        f"{key}: has no effect with privacy=dp, which has its own training. Leave it out; rounds and privacy.steps "
        "set how long that is."
        for key in sorted(recipe | given & {"smoothing"})
    ]


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *groups, name = key.split(".")
    for group in groups:
        values = values.setdefault(group, {})
    values[name] = value


def _with_user_folder(words: Sequence[str]) -> tuple[Path | None, list[str]]:
    """The folder that `config_dir` names, and the other words after those of its config.yaml."""
    named = [word.removeprefix("config_dir=") for word in words if word.startswith("config_dir=")]
    others = [word for word in words if not word.startswith("config_dir=")]
    if not named:
        return None, others
    folder = Path(_as_typed("config_dir", named[-1] or "."))
    check_folder(folder, CONFIGS)
    choices, values = base_settings(folder)
    own = [*choices, *(as_word(key, value) for key, value in flatten(values) if value is not None)]
    if any(word.lstrip("+").partition("=")[0] in ("task", "classes", "findings") for word in others):
        own = [word for word in own if word.partition("=")[0] not in TASK_WORDS]
    return folder, [*own, *others]


def _values(overrides: list[str], user_folder: Path | None) -> Any:
    """Composing takes a good part of a second, so it is done once for each choice of files. A user's may change."""
    composed = _compose.__wrapped__ if user_folder else _compose
    config = OmegaConf.create(composed(tuple(each for each in overrides if not each.startswith("++")), user_folder))
    for each in _parser().parse_overrides([each for each in overrides if each.startswith("++")]):
        OmegaConf.update(config, each.get_key_element().removeprefix("++"), each.value(), force_add=True)
    return OmegaConf.to_container(config, resolve=False)


@lru_cache
def _compose(overrides: tuple[str, ...], user_folder: Path | None) -> Any:
    if user_folder:
        overrides += (f"hydra.searchpath=[{json.dumps(f'file://{user_folder}', ensure_ascii=False)}]",)
    # The calling program may itself run under Hydra, which allows one search path at a time.
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            return OmegaConf.to_container(compose("config", list(overrides)), resolve=False)
    finally:
        GlobalHydra.instance().hydra = outer


def _describe_encoder(model: dict[str, Any], given: set[str]) -> None:
    from cxrfed.common.models import hugging_face  # loads PyTorch

    model["backbone"], folder = hugging_face.name_and_folder(model["backbone"])
    if model.get("weights", "imagenet") not in NAMED_WEIGHTS:
        folder = Path(model["weights"])
    elif folder:
        model.setdefault("weights", str(folder))
    encoder = hugging_face.describe(model["backbone"], folder)
    model["config"] = encoder.config
    if "model.side" not in given:
        model["side"] = encoder.side


def _fit_defaults_to_model(values: dict[str, Any], given: set[str], problems: Problems) -> None:
    model, recipe = values.setdefault("model", {}), values["recipe"]
    backbone, defaults = str(model.get("backbone")), {}
    if backbone.startswith(HF):
        if "model.backbone" in given or not model.get("config"):
            try:
                _describe_encoder(model, given)
            except InputError as error:
                raise InputError(*problems.lines, *error.lines) from error
        if model.get("weights") != "random":
            recipe.setdefault("train", "lora" if model.get("lora") else "head")
            defaults = _FOR_AN_ENCODER.get(str(recipe["train"]), {})
    elif "model.backbone" in given:
        from cxrfed.common.models.backbones import is_from_timm, own_side  # loads PyTorch

        if "model.side" not in given:
            model["side"] = own_side(backbone) or model.get("side", 224)
        if not is_from_timm(backbone):
            defaults = {"recipe.frozen_stages": 0}  # nothing is known of a user's own
    is_default = recipe["name"] == "default" or recipe["within_site"]
    if is_default and backbone == PACKAGED_BACKBONE and "init" not in values:
        model.setdefault("weights", "cxr")
    if "init" in values:
        given = given | {"model.head"}  # which that model has settled
    usual, chosen = dict(flatten(to_plain(Settings()))), dict(flatten(values))
    for key, value in (_BY_WEIGHTS.get(str(model.get("weights")), {}) | defaults).items():
        if key not in given and chosen.get(key, usual[key]) == usual[key]:
            _assign(values, key, value)
    if recipe.get("train") == "head" and "recipe.augmentation" not in given and recipe["augmentation"] != "crop":
        recipe["augmentation"] = "none"  # so that each film's features are worked out once
    if recipe.get("train") == "lora" and "model.lora" not in given:
        model["lora"] = model.get("lora") or _LORA_RANK


def _over_stored(file: Path, kind: type[Settings], values: dict[str, Any], given: set[str]) -> dict[str, Any]:
    """A run goes on with the settings it began with, whatever the defaults have become. Only `given` ones differ."""
    try:
        stored = read_stored_settings(file)
    except (OSError, InputError):
        return values  # what is wrong with the folder is for RunFolder to say
    if stored.pop("kind", None) != kind.__name__.lower():
        return values
    if values["recipe"]["name"] == stored["recipe"]["name"]:
        given = given - {"recipe"}
    if values["model"].get("backbone") == stored["model"]["backbone"]:
        given = given - {"model"}  # its default weights may have changed
    if asks_the_same(values["task"], type_adapter(Task).validate_python(stored["task"])):
        given = given - {"task"}  # a newer release may know more synonyms
    merged = {key: value for key, value in stored.items() if key not in OPERATIONAL and key not in given}
    for key, value in flatten(values):
        if any(key == each or key.startswith(f"{each}.") for each in given):
            _assign(merged, key, value)
    return merged


def _as_typed(key: str, value: str) -> str:
    if value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1]
    if key in ("partition.column", "study", "purpose", *TASK_WORDS) or (
        key == "model.weights" and value in NAMED_WEIGHTS
    ):
        return value
    return str(Path(value).expanduser().resolve())


def _override(key: str, value: str, known: list[str], user_folder: Path | None) -> list[str]:
    if not value:
        raise InputError(f'{key}: has no value. Write SETTING=VALUE, as in rounds=8 or study="Two words".')
    groups = {name.partition(".")[0] for name in known if "." in name}
    folders = [folder / key for folder in (CONFIGS, user_folder) if folder and key in groups]
    choices = sorted(file.stem for folder in folders for file in folder.glob("*.yaml"))
    if value in choices:
        return [f"{key}={value}"]
    if key == "model" and "/" in value and ":" not in value:
        raise InputError(f"model={value}: unknown model. For a Hugging Face encoder, write model={HF}{value}.")
    if key == "model":
        key = "model.backbone"
    elif key == "strategy":
        key = "strategy.kind"
    elif choices:
        raise InputError(f"{key}={value}: unknown {key}. Choose one of {', '.join(choices)}.")
    elif key not in known and key.rpartition(".")[0] not in _OPTIONS:
        advice = f"Did you mean {close}?" if (close := closest(key, known)) else "docs/settings.md lists the settings."
        raise InputError(f"{key}: unknown setting. {advice}")
    try:
        if not _parser().parse_override(f"{key}={value}").is_sweep_override():
            return [f"++{key}={value}"]
    except HydraException:
        pass
    raise InputError(f"{key}={value}: cannot be read. Write a list as [a,b] and a number as 0.5. Quote other text.")
