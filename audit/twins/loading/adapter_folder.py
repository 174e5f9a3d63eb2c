"""What an adapter's folder may hold, and whether it was made for this base. No weights are read."""

import re
from pathlib import Path

from audit.errors import InputError
from audit.files import file_digest
from audit.twins.loading import llava_trainer
from audit.twins.loading.sources import EXTRA_WEIGHTS, Source

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".npy", ".pkl", ".h5", ".msgpack")
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.\w+")
_EARLIER_STEPS = re.compile(r"(checkpoint|global_step|epoch|step)[-_]?\d+")


def open_adapter(folder: Path, base: Source) -> Source:
    """Raises `InputError` unless the folder is a peft LoRA for `base`, with no weights that would go unused."""
    if not folder.is_dir():
        raise InputError(f"The adapter folder {folder} does not exist.")
    adapter = Source(str(folder), folder)
    adapter.weight_patterns = WEIGHTS
    config = adapter.read_json(CONFIG)
    if config.get("peft_type") != "LORA":
        problem = f"is of type {config.get('peft_type')}" if config else f"has no {CONFIG}"
        raise InputError(f"{folder} {problem}, so it is not a peft LoRA adapter.")
    stated = config.get("base_model_name_or_path")
    if adapter.weights and stated and not _is_same_base(str(stated), base):
        raise InputError(
            f"The adapter {folder} was made for {stated}, not for {base.location}. If they are the same"
            f" weights, change base_model_name_or_path in its {CONFIG}."
        )
    if unknown := _unknown_weights(folder):
        raise InputError(
            f"The adapter {folder} also holds {unknown[0]}, which peft would not load. If your deployment loads it,"
            f" save its tensors in {EXTRA_WEIGHTS[0]}, under the model's names for them. If not, move it out."
        )
    llava_trainer.check_settings(adapter, base)
    return adapter


def _unknown_weights(folder: Path) -> list[str]:
    """Here and one level down, where some trainers put the tower and the projector."""
    inner = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(".")]
    parts = [path for path in inner if not _EARLIER_STEPS.fullmatch(path.name) and not (path / CONFIG).exists()]
    names = (
        path.relative_to(folder).as_posix()
        for place in (folder, *parts)
        for path in place.glob("[!.]*")
        if path.suffix.lower() in _WEIGHT_SUFFIXES and not _TRAINER_STATE.fullmatch(path.name)
    )
    return sorted(name for name in names if name not in (*WEIGHTS, *EXTRA_WEIGHTS))


def _is_same_base(stated: str, base: Source) -> bool:
    """Whether an adapter's stated base is this one: by content if both are here, and otherwise by name."""
    if Path(stated).is_dir():
        return Path(stated).samefile(base.folder) or all(
            (copy := Path(stated, path.name)).is_file() and file_digest(copy) == file_digest(path)
            for path in base.weights
        )
    names = [base.location, str(base.folder.resolve()), base.read_json("config.json").get("_name_or_path")]
    return _short_name(stated) in {_short_name(name) for name in names if name}


def _short_name(location: str) -> str:
    in_hub_cache = re.search(r"--([^/\\]+?)[/\\]snapshots[/\\]", location)
    name = in_hub_cache[1].rpartition("--")[2] if in_hub_cache else re.split(r"[/\\]", location.rstrip("/\\"))[-1]
    return llava_trainer.CONVERTED.get(name.casefold(), name.casefold())
