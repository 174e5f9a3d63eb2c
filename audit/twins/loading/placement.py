"""How much memory an audit takes, and whether it is there."""

import gc
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from audit.errors import InputError

BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
GB = 1e9

# Room beside the weights, for libraries, activations and ONNX Runtime's working copies.
_TWIN_SHARE, _TWIN_FIXED = 1.3, 2 * GB
_VICTIM_SHARE, _VICTIM_FIXED = 1.25, 0.5 * GB
HALF_EXPORT_ABOVE = 1e9
"""Parameters. A smaller model's export gains too little from fp16 to give up digits for it."""


@dataclass(frozen=True)
class Placement:
    device: str
    precision: str

    @property
    def kind(self) -> str:
        """The device without its number."""
        return self.device.partition(":")[0]


def twin_bytes(parameters: float, precision: str) -> float:
    return parameters * BYTES[precision] * _TWIN_SHARE + _TWIN_FIXED


def victim_bytes(parameters: float, precision: str) -> float:
    return parameters * BYTES[precision] * _VICTIM_SHARE + _VICTIM_FIXED


def check_fits(name: str, parameters: float, twin: Placement | None, victim: Placement | None) -> None:
    """Raises `InputError`, with what would fit, if memory is short. A part that is not on this machine is None."""
    for device in {placement.device for placement in (twin, victim) if placement}:
        free, need = free_bytes(device), _need(device, parameters, twin, victim)
        if need <= free:
            continue
        options = {"--precision fp16": (_halved(twin), _halved(victim))}
        if twin and victim:
            options["a remote --endpoint"] = twin, None
            options["a remote --endpoint and --precision bf16"] = _halved(twin), None
        sizes = {option: _need(device, parameters, *placements) for option, placements in options.items()}
        fitting = [f"{option} ({size / GB:.0f} GB)" for option, size in sizes.items() if size <= free]
        least = min(sizes, key=sizes.__getitem__)
        advice = f"Even with {least} it needs {sizes[least] / GB:.0f} GB."
        if fitting:
            advice = f"What would fit: {'; '.join(fitting)}."
        raise InputError(f"{name} needs about {need / GB:.0f} GB on {device}, and {free / GB:.0f} GB is free. {advice}")


def check_room_for_workers(workers: int, parameters_each: float) -> None:
    """Raises `InputError` if this machine's memory cannot hold so many twins, even in bf16."""
    each, free = twin_bytes(parameters_each, "bf16"), free_bytes("cpu")
    if workers * each > free:
        raise InputError(
            f"{workers} workers need at least {each / GB:.1f} GB each, and {free / GB:.0f} GB is free. Lower --workers."
        )


def _halved(placement: Placement | None) -> Placement | None:
    return placement and Placement(placement.device, "fp16")


def _need(device: str, parameters: float, twin: Placement | None, victim: Placement | None) -> float:
    placed = ((twin, twin_bytes), (victim, victim_bytes))
    return sum(size(parameters, where.precision) for where, size in placed if where and where.device == device)


def free_bytes(device: str) -> float:
    if device != "cpu":
        import torch

        # What torch keeps for reuse would count as taken.
        release_memory()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    # In a container the host's figure is not ours to use.
    with suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def release_memory() -> None:
    """Frees the models that were dropped. torch would keep their GPU memory from ONNX Runtime and other processes."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def pick_device(device: str) -> str:
    """Resolves `auto`. Raises `InputError` for a GPU that PyTorch does not find."""
    import torch

    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {device} was asked for, but PyTorch finds no such GPU.")
    return device


def pick_placement(device: str, precision: str, for_speed: bool) -> Placement:
    """A twin's, with each `auto` resolved. `for_speed` allows bf16 on a CPU that has instructions for it."""
    import torch

    device = pick_device(device)
    if precision != "auto":
        return Placement(device, precision)
    if device != "cpu":
        with torch.cuda.device(device):
            return Placement(device, "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16")
    capabilities = torch.cpu.get_capabilities()
    has_bf16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return Placement(device, "bf16" if for_speed and has_bf16 else "fp32")


def export_placement(device: str, precision: str, parameters: float) -> Placement:
    """An export's. A GPU that ONNX Runtime cannot use is passed over only if it was not asked for."""
    has_cuda = _onnx_runtime_has_cuda()
    # Asking torch for a GPU costs its import.
    picked = "cpu" if device == "cpu" or (device == "auto" and not has_cuda) else pick_device(device)
    if picked != "cpu" and not has_cuda:
        raise InputError(
            f"--device {picked} needs onnxruntime-gpu, but the CPU onnxruntime is installed. Run `pip uninstall"
            " onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'`, or leave --device out, which keeps the"
            " export on the CPU."
        )
    is_large = picked != "cpu" and parameters > HALF_EXPORT_ABOVE
    return Placement(picked, "fp16" if precision == "fp16" or (is_large and precision != "fp32") else "fp32")


def _onnx_runtime_has_cuda() -> bool:
    import onnxruntime

    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()
