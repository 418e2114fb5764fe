"""`model=hf:NAME`: a vision encoder in the format of `transformers`.

Only the coordinator reads its files. A hospital gets the numbers of its config, and builds the network from the
installed library. Some of a config's general keys make that library fetch and run code, so none of those is passed on.
"""

import dataclasses
import inspect
import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
import torch
from pydantic import BaseModel, Field, FiniteFloat, StrictBool, TypeAdapter, ValidationError
from torch import Tensor

from cxrfed.common.errors import Failure, InputError
from cxrfed.common.fields import HF

MODEL_TYPES = (
    *("dinov2", "dinov2_with_registers", "dinov3_vit", "vit", "siglip_vision_model"),
    *("resnet", "convnext", "convnextv2"),
)
MAX_PARAMETERS = 450_000_000  # a message holds 2 GB
MAX_LAYERS, MAX_PATCHES = 100, 80**2
_HUB_NAME = re.compile(r"\w[\w.\-]{0,95}/\w[\w.\-]{0,95}", re.ASCII)
_FILES = "config.json, preprocessor_config.json and model.safetensors"

_Size = Annotated[int, Field(strict=True, ge=0, le=65_536)]
_Number = Annotated[float, Field(strict=True, ge=0, le=65_536)]
_Word = Annotated[str, Field(pattern=r"^\w{1,40}$")]
_Values = TypeAdapter(
    dict[_Word, StrictBool | _Size | _Number | _Word | Annotated[list[_Size], Field(max_length=8)] | None]
)
_Positive = Annotated[FiniteFloat, Field(gt=0)]
_CHANNELS = Field(min_length=1, max_length=3)


class _Preprocessor(BaseModel):
    size: int | dict[str, int | None]
    crop_size: int | dict[str, int | None] | None = None
    do_center_crop: bool | None = None
    do_rescale: bool = True
    rescale_factor: _Positive = 1 / 255
    do_normalize: bool = True
    image_mean: Annotated[list[FiniteFloat], _CHANNELS]
    image_std: Annotated[list[_Positive], _CHANNELS]


@dataclass(frozen=True)
class Encoder:
    """What an encoder's own files say of it."""

    config: str  # as `ModelSpec.config`
    side: int
    mean: list[float]  # of grey levels in [0, 1]
    deviation: list[float]


def require(package: str, asked: str) -> None:
    if not find_spec(package):
        raise InputError(f"{asked}: needs {package}, which is not installed. Install cxrfed with its [hf] extra.")


def accepted(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Those that this kind of encoder has."""
    return {name: value for name, value in options.items() if name in inspect.signature(function).parameters}


def patch_side(config: Any) -> int:
    """In pixels. For a convolutional network that is the stride of its last map."""
    return 32 if hasattr(config, "depths") else config.patch_size


def _config_class(name: str, model_type: object) -> Any:
    require("transformers", f"model={name}")
    from transformers import CONFIG_MAPPING

    if model_type not in MODEL_TYPES:
        raise InputError(f"model={name}: is of the type {model_type!s:.40}. Choose one of {', '.join(MODEL_TYPES)}.")
    return CONFIG_MAPPING[model_type]


def _own_keys(config_class: Any) -> list[str]:
    from transformers import PreTrainedConfig

    general = {each.name for each in dataclasses.fields(PreTrainedConfig)}
    return [each.name for each in dataclasses.fields(config_class) if each.name not in general and each.name[0] != "_"]


def _model_class(config: Any) -> tuple[Any, dict[str, Any]]:
    from transformers import MODEL_MAPPING

    kind: Any = MODEL_MAPPING[type(config)]
    return kind, accepted(kind.__init__, add_pooling_layer=False)


@lru_cache(maxsize=8)
def checked_config(name: str, text: str, side: int) -> Any:
    """The library's config, if the text holds only that type's own numbers and the network is within the limits."""
    unsound = f"model={name}: its config.json does not describe a network that can be built. Download it again."
    try:
        values = _Values.validate_json(text)
    except ValidationError as error:
        raise InputError(unsound) from error
    config_class = _config_class(name, values.pop("model_type", None))
    if not values.keys() <= set(_own_keys(config_class)) or values.get("num_channels") not in (1, 3):
        raise InputError(unsound)
    try:
        depths: Any = values.get("depths") or [values.get("num_hidden_layers") or 0]
        if max(sum(depths), values.get("num_stages") or 0) > MAX_LAYERS:  # type: ignore[operator]
            raise InputError(f"model={name}: has over {MAX_LAYERS} layers, which is the limit. Choose a smaller one.")
        config = config_class(**values)
        kind, options = _model_class(config)
        with torch.device("meta"):
            size = kind(config, **options).num_parameters()
        patches, rest = divmod(side, patch_side(config))
    except InputError:
        raise
    except Exception as error:
        raise InputError(unsound) from error
    if size > MAX_PARAMETERS:
        raise InputError(f"model={name}: has {size:,} parameters, and the limit is {MAX_PARAMETERS:,}. Choose another.")
    if rest or patches**2 > MAX_PATCHES:
        raise InputError(
            f"model.side={side}: {name} cuts a film into at most {MAX_PATCHES:,} patches of {patch_side(config)} "
            "pixels. Choose a side that is a multiple of that."
        )
    return config


def build(name: str, text: str, side: int) -> Any:
    config = checked_config(name, text, side)
    kind, options = _model_class(config)
    return kind(config, **options)


def name_and_folder(typed: str) -> tuple[str, Path | None]:
    """Of `hf:OWNER/NAME` or `hf:FOLDER`. A folder's path is the coordinator's own business, so its name stands in."""
    source = typed.removeprefix(HF)
    if source and (folder := Path(source).expanduser()).is_dir():
        folder = folder.resolve()
        return HF + (re.sub(r"[^\w.\-]+", "_", folder.name, flags=re.ASCII).strip(".-")[:96] or "encoder"), folder
    if not _HUB_NAME.fullmatch(source):
        raise InputError(f"model={typed}: is no folder, and no name such as hf:microsoft/rad-dino. Check its spelling.")
    return typed, None


def _file(name: str, folder: Path | None, file: str) -> Path:
    if folder:
        if not (folder / file).is_file():
            raise InputError(f"{folder}: has no {file}. Give a folder with the encoder's {_FILES}.")
        return folder / file
    from huggingface_hub import hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(hf_hub_download(name.removeprefix(HF), file))
    except Exception as error:
        raise Failure(
            f"model={name}: its {file} could not be downloaded ({type(error).__name__}). Check the name. Or download "
            f"{_FILES} from huggingface.co/{name.removeprefix(HF)} on another machine, and give model=hf:FOLDER."
        ) from error


def _side(size: int | dict[str, int | None]) -> int:
    return size if isinstance(size, int) else size.get("height") or size["shortest_edge"] or 0


def describe(name: str, folder: Path | None) -> Encoder:
    require("transformers", f"model={name}")
    file = _file(name, folder, "config.json")
    try:
        values = json.loads(file.read_bytes())
        values = values.get("vision_config", values)
        model_type = values["model_type"]
        config_class = _config_class(name, model_type)
        keys = _own_keys(config_class)
        # With the library's defaults written out, since those may change.
        config = config_class(**{key: values[key] for key in keys if key in values})
        own = {"model_type": model_type} | {key: getattr(config, key) for key in keys}
        file = _file(name, folder, "preprocessor_config.json")
        found = _Preprocessor.model_validate_json(file.read_bytes())
        side = _side(found.crop_size if found.do_center_crop and found.crop_size else found.size)
    except Failure:
        raise
    except Exception as error:
        raise InputError(f"{file}: is damaged, or is not that of a vision encoder. Download it again.") from error
    scale = 255 * (found.rescale_factor if found.do_rescale else 1)
    mean, deviation = (found.image_mean, found.image_std) if found.do_normalize else ([0.0], [1.0])
    return Encoder(json.dumps(own), side, [each / scale for each in mean], [each / scale for each in deviation])


def published_weights(name: str, folder: Path | None, config: Any) -> dict[str, Tensor]:
    """By the names that the installed library gives them. It is handed the tensors, so it reads nothing itself."""
    from transformers.utils import logging as its_log

    file, (kind, options) = _file(name, folder, "model.safetensors"), _model_class(config)
    unfit = f"{file}: is damaged, or does not fit its config.json. Download it again."
    its_log.set_verbosity_error()  # it would list the weights of a classifier's head, which are not needed
    its_log.disable_progress_bar()
    try:
        state = safetensors.torch.load_file(file)
        network, found = kind.from_pretrained(
            None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True, **options
        )
    except (safetensors.SafetensorError, RuntimeError, ValueError) as error:
        raise InputError(unfit) from error
    if found["missing_keys"]:
        raise InputError(unfit)
    return network.state_dict()
