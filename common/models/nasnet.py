"""NASNet-A-Mobile (4 @ 1056) of Zoph et al., from the cells of timm's NASNet-A-Large. timm has no weights for it."""

from functools import partial
from typing import Any

from timm.layers import ClassifierHead, ConvNormAct
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.nasnet import CellStem0, CellStem1, FirstCell, NormalCell, ReductionCell0
from torch import Tensor, nn

_STEM = 32

# timm's registry looks for this name.
default_cfgs = generate_default_cfgs({"nasnetamobile": {"mean": (0.5,) * 3, "std": (0.5,) * 3}})


class NASNetAMobile(nn.Module):
    def __init__(self, num_classes: int = 1000, in_chans: int = 3) -> None:
        super().__init__()
        norm = partial(nn.BatchNorm2d, eps=0.001)
        self.conv0 = ConvNormAct(in_chans, _STEM, 3, stride=2, padding=0, norm_layer=norm, apply_act=False)
        self.stem0, self.stem1 = CellStem0(_STEM, 11, "same"), CellStem1(_STEM, 22, "same")
        self.cells, self.feature_info = nn.ModuleList(), []
        # A cell reads the last two outputs. It joins six branches of `filters` channels, or four if it reduces.
        earlier, last = 4 * 11, 4 * 22
        for filters, reduction in ((44, 8), (88, 16), (176, 32)):
            if self.cells:
                self.cells.append(ReductionCell0(earlier, filters, last, filters, "same"))
                earlier, last = last, 4 * filters
            for cell, left in ((FirstCell, filters // 2), *[(NormalCell, filters)] * 3):
                self.cells.append(cell(earlier, left, last, filters, "same"))
                earlier, last = last, 6 * filters
            self.feature_info.append(
                {"num_chs": last, "reduction": reduction, "module": f"cells.{len(self.cells) - 1}"}
            )
        self.head = ClassifierHead(last, num_classes)

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        return {"stem": r"^conv0|^stem", "blocks": r"^cells\.(\d+)"}

    def forward_features(self, pictures: Tensor) -> Tensor:
        first = self.conv0(pictures)
        earlier = self.stem0(first)
        last = self.stem1(first, earlier)
        for cell in self.cells:
            earlier, last = last, cell(last, earlier)
        return last.relu()

    def forward_head(self, features: Tensor) -> Tensor:
        return self.head(features)

    def forward(self, pictures: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(pictures))


@register_model
def nasnetamobile(pretrained: bool = False, **options: Any) -> nn.Module:
    return build_model_with_cfg(NASNetAMobile, "nasnetamobile", pretrained, **options)
