"""The types of single settings, with their limits."""

from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field

SPLITS = ("train", "val", "test")
MAX_DATASETS = 100  # at one site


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
BackboneName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_]{1,80}(\.[A-Za-z0-9_\-]{1,80})?$")]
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
Start = Literal["cxr", "imagenet", "random", "file"]  # the weights that a model's first run started from
HeadKind = Literal["x", "linear"]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
