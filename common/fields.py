"""The types of single settings, with their limits."""

from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field

SPLITS = ("train", "val", "test")
MAX_DATASETS = 100  # at one site
HF = "hf:"  # before the name of a Hugging Face encoder


class Checked:
    """Base of dataclasses that are read from outside: unknown fields and non-finite numbers are errors."""

    __pydantic_config__ = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, arbitrary_types_allowed=True
    )


def _threshold_rule(rule: str | float) -> str | float:
    if not (rule in ("f1", "none") if isinstance(rule, str) else 0 < rule <= 1):
        raise ValueError("give f1, none, or a sensitivity such as 0.95")
    return rule


Threshold = Annotated[str | float, AfterValidator(_threshold_rule)]
ClassName = Annotated[str, Field(pattern=r"^\w[\w \-]{0,63}$")]
# Not `hf-hub:...` or `local-dir:...`, which would make timm fetch or read something.
_TIMM_NAME, _HF_PART = r"[A-Za-z0-9_]{1,80}(\.[A-Za-z0-9_\-]{1,80})?", r"[A-Za-z0-9_][A-Za-z0-9_.\-]{0,95}"
BackboneName = Annotated[str, Field(pattern=rf"^({_TIMM_NAME}|{HF}{_HF_PART}(/{_HF_PART})?)$")]
EncoderConfig = Annotated[str, Field(max_length=4000)]  # JSON; see `models.hugging_face`
LoraRank = Annotated[int, Field(ge=0, le=128)]
PluginName = Annotated[str, Field(pattern=r"^\w{1,64}$")]
RecipeName = Annotated[str, Field(pattern=r"^\w{1,32}$")]
Side = Annotated[int, Field(ge=32, le=1024)]
Crop = Annotated[float, Field(ge=0, le=0.3)]
Rate = Annotated[float, Field(gt=0, le=1)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
Delta = Annotated[float, Field(ge=1e-12, le=1e-3)]
RoundCount = Annotated[int, Field(ge=1, le=10_000)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Title = Annotated[str, Field(max_length=200)]
Purpose = Annotated[str, Field(max_length=2000)]
DataSetName = Annotated[str, Field(pattern=r"^\w[\w.\-]{0,63}$")]
Hierarchy = Literal["flat", "hierarchical"]
Start = Literal["cxr", "imagenet", "published", "random", "file"]  # the weights that a model's first run started from
HeadKind = Literal["x", "linear"]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
