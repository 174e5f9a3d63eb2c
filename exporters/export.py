"""Exports, cached by content. One that is half written, damaged or unlike PyTorch is never used."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import onnxruntime
from pydantic import BaseModel, ValidationError

import audit.twins
import exporters
import model_repo
from audit.config.settings import Loadable
from audit.errors import AuditError, InputError, ParityError, one_line
from audit.files import cache_folder, file_digest, json_digest, locked_for_writing
from audit.log import get_logger
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.loading.placement import (
    Placement,
    check_fits,
    export_placement,
)
from exporters.cache import code_digest, evict, mark_used, size_limit
from exporters.repository import VERSION

log = get_logger("audit.exporters")
RECEIPT = "export.json"
_BANS = ("bad_words_ids", "begin_suppress_tokens", "no_repeat_ngram_size", "suppress_tokens")
_NOT_IN_OUR_DECODER = (*_BANS, "forced_bos_token_id", "min_length", "min_new_tokens", "sequence_bias")


class Receipt(BaseModel):
    """export.json. It is written last, once the parity check has passed."""

    name: str
    weights: str
    adapter: str | None
    device: str
    precision: str
    parity_error: float
    files: dict[str, str]


@dataclass(frozen=True)
class Export:
    root: Path
    """What `tritonserver --model-repository` takes."""
    receipt: Receipt

    @property
    def model_folder(self) -> Path:
        return self.root / self.receipt.name / VERSION

    @property
    def graphs(self) -> dict[str, str]:
        return {Path(path).name: digest for path, digest in self.receipt.files.items() if ".onnx" in path}


def why_no_export(checkpoint: Checkpoint) -> str | None:
    """Why our runtime could not answer as the checkpoint does, or None."""
    if not checkpoint.family.exports:
        return "its architecture has none"
    settings = checkpoint.source.read_json("generation_config.json")
    unusual = [name for name in _NOT_IN_OUR_DECODER if settings.get(name)]
    return f"its generation settings have {unusual[0]}" if unusual else None


def fitting_export(
    checkpoint: Checkpoint, settings: Loadable, parameters: float, twin: Placement | None, say: Callable[[str], None]
) -> tuple[Export, str]:
    """The export that the settings ask for, and the device to run it on. It must fit in memory beside the `twin`."""
    placement = export_placement(settings.device, settings.precision, parameters)
    check_fits(checkpoint.name, parameters, twin, placement)
    try:
        return cached_export(checkpoint, placement, parameters, say), placement.device
    except ParityError as error:
        if placement.precision == "fp32":
            raise
        if settings.precision == "fp16":
            raise ParityError(f"{error} {checkpoint.name} loses too much in fp16: use --precision fp32.") from error
        say(f"{checkpoint.name} is exported in fp32, because fp16 changes it. {error}")
    placement = Placement(placement.device, "fp32")
    check_fits(checkpoint.name, parameters, twin, placement)
    return cached_export(checkpoint, placement, parameters, say), placement.device


def cached_export(
    checkpoint: Checkpoint, placement: Placement, parameters: float, say: Callable[[str], None]
) -> Export:
    """The checkpoint's export from the cache. If there is no intact one, it is made and checked first."""
    if reason := why_no_export(checkpoint):
        raise InputError(
            f"{checkpoint.name} has no ONNX export: {reason}."
            " `audit run` takes it with no --endpoint, or with its server's URL."
        )
    name, precision, root = checkpoint.served_name, placement.precision, _root(checkpoint, placement)
    if found := _found(root):
        return found
    limit = size_limit()
    with locked_for_writing(root):
        # Another process may have made it meanwhile.
        if receipt := intact_receipt(root):
            return Export(root, receipt)
        # So that each run does not spend minutes on finding it out again.
        if (refusal := root.with_suffix(".refused")).is_file():
            raise ParityError(refusal.read_text(encoding="utf-8"))
        say(f"Exporting {checkpoint.name} to ONNX. Later runs reuse the export.")
        partial = root.with_suffix(".partial")
        for leftover in (root, partial):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            from exporters.making import make_export

            error = make_export(checkpoint, partial, placement, parameters)
            files = {p.relative_to(partial).as_posix(): file_digest(p) for p in partial.rglob("*") if p.is_file()}
            receipt = Receipt(
                name=name,
                weights=checkpoint.digest,
                adapter=checkpoint.adapter_digest,
                device=placement.kind,
                precision=precision,
                parity_error=error,
                files=dict(sorted(files.items())),
            )
            (partial / RECEIPT).write_text(receipt.model_dump_json(indent=2), encoding="utf-8")
            partial.rename(root)
        except ParityError as error:
            if precision == "fp16":
                refusal.write_text(str(error), encoding="utf-8")
            raise
        except AuditError, OSError:
            raise
        except Exception as error:  # The exporter and ONNX Runtime share no error type.
            raise AuditError(f"Cannot export {checkpoint.name}: {one_line(error.__cause__ or error)}") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    evict(root.parent, limit)
    return Export(root, receipt)


def ready_export(checkpoint: Checkpoint, settings: Loadable) -> Export | None:
    """The cached export for a CPU, if that is what the settings ask for. Finding it loads no model library."""
    placement = export_placement(settings.device, settings.precision, parameters=0)
    return None if placement.device != "cpu" or why_no_export(checkpoint) else _found(_root(checkpoint, placement))


def _root(checkpoint: Checkpoint, placement: Placement) -> Path:
    # Which GPU it is says nothing of the machine that will serve the export.
    served = checkpoint.digest, checkpoint.adapter_digest, checkpoint.system_prompt
    key = json_digest([*served, placement.kind, placement.precision, _exporter_digest()])
    return cache_folder() / "exports" / f"{checkpoint.served_name}-{key[:16]}"


def _found(root: Path) -> Export | None:
    if not (receipt := intact_receipt(root)):
        return None
    log.debug("Using the cached export %s.", root)
    mark_used(root)
    return Export(root, receipt)


def intact_receipt(root: Path) -> Receipt | None:
    try:
        receipt = Receipt.model_validate_json((root / RECEIPT).read_bytes())
        intact = all(file_digest(root / path) == digest for path, digest in receipt.files.items())
    except OSError, ValidationError:
        return None
    return receipt if intact else None


@cache
def _exporter_digest() -> str:
    """Changes with any code or library that could change an export, and not with a comment or a docstring."""
    folders = [Path(package.__path__[0]) for package in (audit.twins, exporters, model_repo)]
    code = [code_digest(path.read_bytes()) for folder in folders for path in folder.rglob("*.py")]
    templates = [file_digest(path) for folder in folders for path in folder.glob("templates/*")]
    libraries = [
        version(name)
        for name in ("torch", "transformers", "timm", "open_clip_torch", "peft", "onnxscript", "tokenizers")
    ]
    return json_digest([sorted(code), sorted(templates), libraries, onnxruntime.__version__])
