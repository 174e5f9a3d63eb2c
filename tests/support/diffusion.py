"""Small random stand-ins for DiffV2IR's three checkpoints, in their published layouts."""

import re

import torch
import transformers as hf
from diffusers import AutoencoderKL, UNet2DConditionModel

from tests.support.tiny import SQUASH, TOWER, VISION, save, tokenizer

_RESIDUAL = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_UNET = [
    (r"(resnets\.\d\.)(\w+)", lambda m: m[1] + _RESIDUAL[m[2]]),
    (
        r"down_blocks\.(\d)\.(res|att)\w+\.(\d)",
        lambda m: f"input_blocks.{3 * int(m[1]) + int(m[3]) + 1}.{+(m[2] == 'att')}",
    ),
    (r"up_blocks\.(\d)\.(res|att)\w+\.(\d)", lambda m: f"output_blocks.{3 * int(m[1]) + int(m[3])}.{+(m[2] == 'att')}"),
    (r"mid_block\.(res|att)\w+\.(\d)", lambda m: f"middle_block.{2 * int(m[2]) + (m[1] == 'att')}"),
    (r"down_blocks\.0\.downsamplers\.0\.conv", "input_blocks.3.0.op"),
    (r"up_blocks\.0\.upsamplers\.0", "output_blocks.2.1"),
    (r"time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    ("conv_in", "input_blocks.0.0"),
    ("conv_norm_out", "out.0"),
    ("conv_out", "out.2"),
]
_VAE = [
    (r"up_blocks\.(\d)", lambda m: f"up.{3 - int(m[1])}"),
    ("down_blocks", "down"),
    (r"samplers\.0", "sample"),
    (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    ("resnets", "block"),
    (r"to_out\.0", "proj_out"),
    ("to_|group_|conv_(?=norm)", ""),
]


class Callback:
    """Lightning stores its callbacks' classes in a checkpoint."""


def _renamed(model, rules):
    tensors = {}
    for key, tensor in model.state_dict().items():
        for rule in rules:
            key = re.sub(*rule, key)
        tensors[key] = tensor[..., None, None] if ".attn_1." in key and tensor.ndim == 2 else tensor
    return tensors


def write_diffv2ir(path, channels=12):
    """Returns the UNet that the file holds as its moving average. The plain weights are zero."""
    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        in_channels=channels,
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=64,
    )
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = AutoencoderKL(block_out_channels=[32] * 4, layers_per_block=2, **blocks)
    text = hf.CLIPTextModel(hf.CLIPTextConfig(**TOWER | {"hidden_size": 64, "num_attention_heads": 1}))
    tensors = {f"first_stage_model.{key}": tensor for key, tensor in _renamed(vae, _VAE).items()}
    tensors |= {f"cond_stage_model.transformer.text_model.{key}": t for key, t in text.state_dict().items()}
    tensors["cond_stage_model.transformer.text_model.embeddings.position_ids"] = torch.arange(77)[None]
    for key, tensor in _renamed(unet, _UNET).items():
        tensors[f"model.diffusion_model.{key}"] = torch.zeros_like(tensor)
        tensors[f"model_ema.diffusion_model{key.replace('.', '')}"] = tensor
    torch.save({"state_dict": tensors, "callbacks": {Callback: {"best": Callback()}}}, path)
    return unet.eval()


def write_captioner(folder):
    text = TOWER | {"vocab_size": 36, "encoder_hidden_size": 32, "bos_token_id": 3, "sep_token_id": 1}
    model = hf.BlipForConditionalGeneration(hf.BlipConfig(text_config=text, vision_config=VISION))
    save(folder, model, hf.BlipProcessor(hf.BlipImageProcessorPil(**SQUASH), tokenizer("<s> $A </s>")))


def write_segmenter(folder):
    sizes = {"image_size": 32, "patch_size": 8}
    vision = {"hidden_size": 16, "output_channels": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "mlp_dim": 16}
    config = hf.SamConfig(
        vision_config=vision | sizes | {"num_pos_feats": 8, "global_attn_indexes": [0]},
        prompt_encoder_config=sizes | {"hidden_size": 16},
        mask_decoder_config={"hidden_size": 16, "mlp_dim": 16, "num_attention_heads": 1, "iou_head_hidden_dim": 16},
    )
    images = hf.SamImageProcessor(size={"longest_edge": 32}, pad_size={"height": 32, "width": 32})
    save(folder, hf.SamModel(config), images)
