"""The model families and named models, as data. Reading it needs no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from audit.tasks.base import TaskName
from model_repo.manifest import Kind

TRANSFORMERS_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
OPEN_CLIP_WEIGHTS = (
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.safetensors",
    "open_clip_pytorch_model.bin",
)


@dataclass(frozen=True)
class Recipe:
    """The constants that the paper sets per family."""

    nll_cap: float | None = None
    clean_weight: float = 0.0
    """How strongly captioning suppresses the clean caption."""
    decode_every: int | None = None
    """Updates between success checks. None: whenever the twin's own scores show success."""


@dataclass(frozen=True)
class Part:
    """Frozen weights that a checkpoint leaves out. Its config.json may name another source for them."""

    default: str
    weights: tuple[str, ...] = TRANSFORMERS_WEIGHTS


@dataclass(frozen=True)
class Family:
    twin: str
    """module:Class of its `Twin`."""
    kind: Kind
    model_types: tuple[str, ...] = ()
    """The values of `model_type` in config.json that mean this family."""
    default_task: TaskName = "cls"
    recipe: Recipe = Recipe()
    weights: tuple[str, ...] = TRANSFORMERS_WEIGHTS
    """File patterns, in order of preference."""
    parts: Mapping[str, Part] = field(default_factory=dict)
    caption_prompt: str | None = None
    chats: bool = False
    """It has a chat template, and so a place for a system prompt."""
    twin_with_own_processor: str | None = None
    """For servers that run the library's processor, where that does more than our export."""
    exports: bool = True
    """It can be exported to ONNX. If not, an endpoint judges, or transformers itself."""
    recognises: Callable[[Mapping[str, Any], Path], bool] = lambda config, folder: False
    """For a checkpoint whose `model_type` no family lists: whether it is one of these, by its config and folder."""

    @property
    def tasks(self) -> tuple[TaskName, ...]:
        return ("caption", "vqa") if self.kind == "generator" else ("cls",)


@dataclass(frozen=True)
class NamedModel:
    repo: str
    family: str
    parameters: float
    config: Mapping[str, Any] = field(default_factory=dict)
    """What the repository's own files do not say."""
    files: tuple[str, ...] = ()
    """For a model that is on no hub: the files to fetch from below the URL in `repo`."""


def _is_image_text_to_text(config: Mapping[str, Any], folder: Path) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return config.get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


GENERIC = "image-text-to-text"
_BLIP = Recipe(nll_cap=12, clean_weight=0.3, decode_every=100)
_LLAVA = Recipe(decode_every=50)
_OPENAI_CLIP = "timm/vit_large_patch14_clip_224.openai"

FAMILIES = {
    "open-clip": Family(
        "audit.twins.families.openclip:OpenClip",
        "contrastive",
        weights=OPEN_CLIP_WEIGHTS,
        recognises=lambda config, folder: (folder / "open_clip_config.json").is_file(),
    ),
    "classifier": Family(
        "audit.twins.classifiers:FixedLabelClassifier",
        "classifier",
        # The first is timm's mark.
        recognises=lambda config, folder: (
            "pretrained_cfg" in config or "ForImageClassification" in str(config.get("architectures"))
        ),
    ),
    "clip": Family("audit.twins.families.clip:TransformersClip", "contrastive", ("clip", "siglip")),
    "dual-encoder": Family("audit.twins.families.clip:DualEncoder", "contrastive", ("vision-text-dual-encoder",)),
    "blip2": Family("audit.twins.families.blip2:Blip2", "generator", ("blip-2",), "caption", _BLIP),
    "instructblip": Family("audit.twins.families.blip2:InstructBlip", "generator", ("instructblip",), "caption", _BLIP),
    "blip2-vit-l": Family(
        "audit.twins.families.blip2_vit_l:Blip2VitL",
        "generator",
        ("blip2-vit-l",),
        "caption",
        _BLIP,
        weights=("*.pth",),
        parts={"language": Part("google/flan-t5-xl")},
    ),
    "openflamingo": Family(
        "audit.twins.families.openflamingo:OpenFlamingo",
        "generator",
        ("openflamingo",),
        "caption",
        Recipe(nll_cap=100, decode_every=100),
        weights=("checkpoint.pt",),
        parts={
            "vision": Part(_OPENAI_CLIP, OPEN_CLIP_WEIGHTS),
            "language": Part("anas-awadalla/mpt-1b-redpajama-200b"),
        },
        caption_prompt="What is in the image?",
    ),
    "llava": Family("audit.twins.families.llava:Llava", "generator", ("llava",), "vqa", _LLAVA, chats=True),
    "llava-next": Family(
        "audit.twins.families.llava:LlavaNext",
        "generator",
        ("llava_next",),
        "vqa",
        Recipe(nll_cap=12, decode_every=50),
        chats=True,
    ),
    "smolvlm": Family(
        "audit.twins.families.smolvlm:SmolVlm",
        "generator",
        ("idefics3",),
        "vqa",
        _LLAVA,
        chats=True,
        twin_with_own_processor="audit.twins.families.smolvlm:SplitSmolVlm",
    ),
    "qwen-vl": Family(
        "audit.twins.families.qwen:QwenVl", "generator", ("qwen2_5_vl", "qwen3_vl"), "vqa", _LLAVA, chats=True
    ),
    "internvl": Family("audit.twins.families.internvl:InternVl", "generator", ("internvl",), "vqa", _LLAVA, chats=True),
    "gemma3": Family("audit.twins.families.gemma3:Gemma3", "generator", ("gemma3",), "vqa", _LLAVA, chats=True),
    GENERIC: Family(
        "audit.twins.families.generic:GenericTwin",
        "generator",
        (),
        "vqa",
        _LLAVA,
        chats=True,
        exports=False,
        recognises=_is_image_text_to_text,
    ),
}

# Without "-quickgelu", open_clip runs the OpenAI and MetaCLIP weights with the wrong activation.
_VIT_L = {"open_clip": "ViT-L-14-quickgelu"}

MODELS = {
    "clip-vit-l14": NamedModel(_OPENAI_CLIP, "open-clip", 428e6, _VIT_L),
    "openclip-vit-b16": NamedModel(
        "laion/CLIP-ViT-B-16-laion2B-s34B-b88K", "open-clip", 150e6, {"open_clip": "ViT-B-16"}
    ),
    "metaclip-vit-l14": NamedModel("timm/vit_large_patch14_clip_224.metaclip_2pt5b", "open-clip", 428e6, _VIT_L),
    "eva-clip-g14": NamedModel(
        "timm/eva_giant_patch14_plus_clip_224.merged2b_s11b_b114k",
        "open-clip",
        1.37e9,
        {"open_clip": "EVA01-g-14-plus"},
    ),
    "blip2": NamedModel("Salesforce/blip2-flan-t5-xl", "blip2", 3.94e9),
    "blip2-vit-l": NamedModel(
        "https://storage.googleapis.com/sfr-vision-language-research/LAVIS/models/BLIP2",
        "blip2-vit-l",
        3.24e9,
        files=("blip2_pretrained_flant5xl_vitL.pth", "clip_vit_L.pth"),
    ),
    "instructblip": NamedModel("Salesforce/instructblip-flan-t5-xl", "instructblip", 4.02e9),
    "openflamingo": NamedModel("openflamingo/OpenFlamingo-3B-vitl-mpt1b", "openflamingo", 2.56e9),
    "llava15": NamedModel("llava-hf/llava-1.5-7b-hf", "llava", 7.06e9),
    "llava16": NamedModel("llava-hf/llava-v1.6-mistral-7b-hf", "llava-next", 7.57e9),
    "qwen2.5-vl": NamedModel("Qwen/Qwen2.5-VL-3B-Instruct", "qwen-vl", 3.75e9),
    "qwen3-vl": NamedModel("Qwen/Qwen3-VL-2B-Instruct", "qwen-vl", 2.13e9),
    "internvl3": NamedModel("OpenGVLab/InternVL3-1B-hf", "internvl", 938e6),
    "gemma3": NamedModel("google/gemma-3-4b-it", "gemma3", 4.3e9),
    "smolvlm": NamedModel("HuggingFaceTB/SmolVLM-256M-Instruct", "smolvlm", 256e6),
    "vit-b16": NamedModel("google/vit-base-patch16-224", "classifier", 87e6),
}
