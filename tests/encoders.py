"""Small encoders in the format of transformers, with random weights."""

import json

import torch

_TOKENS = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_WIDE = _TOKENS | {"intermediate_size": 64}
_STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
_TEXT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
# As publishers save them: some with a classifier or a text encoder beside the weights that are wanted.
KINDS = {
    "Dinov2Model": _TOKENS,
    "Dinov2WithRegistersModel": _TOKENS,
    "DINOv3ViTModel": _WIDE | {"num_register_tokens": 4},
    "ViTForImageClassification": _WIDE,
    "SiglipModel": {"vision_config": _WIDE, "text_config": _TEXT},
    "ResNetForImageClassification": _STAGES | {"embedding_size": 8},
    "ConvNextModel": _STAGES,
    "ConvNextV2Model": _STAGES,
}


def write_encoder(folder, kind="Dinov2Model", **preprocessor):
    """Returns the network."""
    import transformers

    torch.manual_seed(0)
    network_class = getattr(transformers, kind)
    network = network_class(network_class.config_class(**KINDS[kind])).eval()
    network.save_pretrained(folder)
    usual = {"size": {"height": 32, "width": 32}, "image_mean": [0.4] * 3, "image_std": [0.3] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(usual | preprocessor))
    return network
