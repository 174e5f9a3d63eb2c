"""The operations that list, export and serve models."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from audit.config.settings import ModelSettings
from audit.errors import InputError
from audit.files import staged_folder, unused_folder
from audit.pipeline.listener import Listener, LoggingListener
from audit.twins.loading.checkpoint import Checkpoint, checkpoint_for
from audit.twins.loading.placement import GB, Placement, pick_device, twin_bytes, victim_bytes
from audit.twins.registry import FAMILIES, MODELS
from audit.victims.local_triton.environment import container_advice, find_interpreter
from audit.victims.local_triton.process import LocalServer, check_ports, serve_repository

if TYPE_CHECKING:
    from exporters.export import Export
BACKENDS = ("python", "onnxruntime", "transformers")


@dataclass(frozen=True)
class ModelInfo:
    name: str
    tasks: tuple[str, ...]
    """The default comes first."""
    parameters: float
    local_gb: float
    """The memory for the twin and a local victim, both in fp32."""
    remote_gb: float
    """The memory for the twin alone, in half precision."""
    source: str


def models() -> list[ModelInfo]:
    listed = []
    for name, model in MODELS.items():
        family, size = FAMILIES[model.family], model.parameters
        tasks = tuple(dict.fromkeys([family.default_task, *family.tasks]))
        local = twin_bytes(size, "fp32") + victim_bytes(size, "fp32")
        listed.append(ModelInfo(name, tasks, size, local / GB, twin_bytes(size, "bf16") / GB, model.repo))
    return listed


def export(
    settings: ModelSettings, out: Path | None = None, listener: Listener | None = None, backend: str = "python"
) -> Export:
    """A Triton model repository that has been checked against PyTorch, in `out` or else in the cache.

    The backend "transformers" gives a checkpoint with the adapter merged into its weights instead.
    """
    out = unused_folder(out, "") if out else None
    if settings.precision == "bf16" and backend != "transformers":
        raise InputError("An export is fp32 or fp16: ONNX Runtime lacks most operators in bf16.")
    if backend not in BACKENDS:
        raise InputError(f"Unknown backend {backend!r}. The backends are: {', '.join(BACKENDS)}.")
    if backend != "python" and settings.consistency:
        raise InputError("--consistency needs --backend python: the guard runs around the graph.")
    checkpoint = checkpoint_for(settings)
    if backend == "transformers":
        return _merged(checkpoint, settings, out, listener)
    if backend == "onnxruntime" and (checkpoint.family.kind != "classifier" or out is None):
        raise InputError("--backend onnxruntime needs --out, and a fixed-label classifier: it serves a single graph.")

    from exporters.export import ready_export
    from exporters.repository import write_native_repository

    is_plain = not settings.consistency
    cached = (is_plain and ready_export(checkpoint, settings)) or _made(checkpoint, settings, listener)
    if out is None:
        return cached
    receipt = cached.receipt
    with staged_folder(out) as copy:
        if backend == "python":
            # A Triton that served the cache has left compiled files there, with their paths.
            shutil.copytree(cached.root, copy, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        else:
            write_native_repository(cached.model_folder, copy, receipt.name, receipt.weights, receipt.adapter)
    return replace(cached, root=out.resolve())


def _made(checkpoint: Checkpoint, settings: ModelSettings, listener: Listener | None) -> Export:
    from audit.pipeline.guard_rule import guard_rule
    from audit.twins.factory import meta_twin
    from exporters.export import fitting_export
    from exporters.guarded import with_guard

    outline = meta_twin(checkpoint)
    rule = guard_rule(settings, outline)
    plain, _ = fitting_export(checkpoint, settings, outline.parameter_count, None, LoggingListener(listener).say)
    return with_guard(plain, rule)


def _merged(checkpoint: Checkpoint, settings: ModelSettings, out: Path | None, listener: Listener | None) -> Export:
    if out is None:
        raise InputError("--backend transformers needs --out.")

    from exporters.merged import write_merged

    # Rounding the sum to half precision can lose a small update, so that is done only when asked for.
    precision = "fp32" if settings.precision == "auto" else settings.precision
    LoggingListener(listener).say(f"Merging the adapter into {checkpoint.name} in {precision}.")
    return write_merged(checkpoint, out, Placement(pick_device(settings.device), precision))


@contextmanager
def serve(
    what: ModelSettings | Path, http_port: int = 0, grpc_port: int = 0, listener: Listener | None = None
) -> Iterator[LocalServer]:
    """NVIDIA's Triton on loopback for the length of the block, with a model or a model repository.

    Port 0 picks a free one.
    """
    if isinstance(what, Path) and not any(what.glob("*/config.pbtxt")):
        raise InputError(f"{what} is not a model repository: it has no MODEL/config.pbtxt.")
    check_ports(http_port, grpc_port)
    with container_advice(what):
        find_interpreter()
        repository = what if isinstance(what, Path) else export(what, listener=listener).root
    device = "auto" if isinstance(what, Path) else what.device
    with serve_repository(repository, LoggingListener(listener).say, http_port, grpc_port, device) as server:
        yield server
