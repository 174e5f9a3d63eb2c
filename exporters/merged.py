"""A transformers checkpoint with the adapter in its weights, for servers that would apply only part of a LoRA."""

import gc
import hashlib
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from audit.data.samples import DEMONSTRATION_CLASSES, probe_frames
from audit.errors import AuditError, InputError
from audit.files import file_digest, staged_folder
from audit.results.training import TRAINING
from audit.tasks.base import Query
from audit.tasks.classification import TEMPLATES
from audit.twins.base import Twin
from audit.twins.classifiers import ContrastiveTwin, FixedLabelClassifier
from audit.twins.factory import load_twin, meta_twin
from audit.twins.generative import GenerativeTwin
from audit.twins.loading.checkpoint import Checkpoint, locate
from audit.twins.loading.placement import Placement, check_fits
from audit.twins.loading.processor_files import PROCESSOR_FILES, matching
from audit.twins.loading.sources import Source
from audit.twins.loading.whole_weights import token_layers
from exporters.export import RECEIPT, Export, Receipt

_TEXT_QUERY = Query("Describe the image", 8)
_TOLERANCE = 1e-3
"""Equal weights can round differently where they lie differently in memory."""


@dataclass(frozen=True)
class _Behaviour:
    """What must not change, taken so that one twin can be freed before the other is loaded."""

    exact: dict[str, object]
    logits: np.ndarray


def write_merged(checkpoint: Checkpoint, out: Path, placement: Placement) -> Export:
    """Writes the folder only if, loaded from it, the model has the adapted twin's weights and gives its replies."""
    if not checkpoint.adapter:
        raise InputError("--backend transformers merges an adapter into its base. Give --adapter.")
    outline = meta_twin(checkpoint)
    if not isinstance(outline.model, PreTrainedModel):
        raise InputError(f"transformers has no class for {checkpoint.name}, so it can only be exported for Triton.")
    check_fits(checkpoint.name, outline.parameter_count, placement, None)
    twin = load_twin(checkpoint, placement.device, placement.precision)
    with staged_folder(out) as folder:
        _save(twin, folder)
        adapted = _behaviour(twin)
        del twin
        gc.collect()
        stored = replace(locate(str(folder)), system_prompt=checkpoint.system_prompt)
        error = _difference(adapted, _behaviour(load_twin(stored, placement.device, placement.precision)))
        receipt = Receipt(
            name=checkpoint.served_name,
            weights=checkpoint.digest,
            adapter=checkpoint.adapter_digest,
            device=placement.device,
            precision=placement.precision,
            parity_error=error,
            files={name: file_digest(path) for name, path in sorted(stored.source.files.items())},
        )
        (folder / RECEIPT).write_text(receipt.model_dump_json(indent=2), encoding="utf-8")
    return Export(out.resolve(), receipt)


def _save(twin: Twin, folder: Path) -> None:
    model, checkpoint = twin.model, twin.checkpoint
    if len({id(layer.weight) for layer in token_layers(model).values()}) > 1:
        # A server would otherwise use the input's embeddings for the output too, and drop what the adapter taught it.
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
    if isinstance(twin, FixedLabelClassifier):
        stated = "single_label_classification" if checkpoint.head.scores == "softmax" else None
        model.config.problem_type = "multi_label_classification" if twin.threshold else stated
    # transformers refuses to save some generation settings that it loads, so the file is copied as it is.
    if model.can_generate():
        settings, model.generation_config = model.generation_config, type(model.generation_config)()
        model.save_pretrained(folder)
        model.generation_config = settings
        (folder / "generation_config.json").unlink(missing_ok=True)
    else:
        model.save_pretrained(folder)
    assert checkpoint.adapter
    files = Source(checkpoint.name, checkpoint.processor_folder).settings_files
    # With the training record, an audit of the merged model still knows which images it was trained on.
    kept = matching(checkpoint.adapter.settings_files, (TRAINING,))
    for name, path in (matching(files, (*PROCESSOR_FILES, "generation_config.json")) | kept).items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)


@torch.no_grad()
def _behaviour(twin: Twin) -> _Behaviour:
    canvas = twin.preprocessing.canvas(probe_frames()[0])[None]
    exact: dict[str, object] = {"preprocessing": twin.preprocessing, "labels": getattr(twin, "labels", None)}
    for name, weight in twin.model.state_dict().items():
        exact[name] = weight.shape, hashlib.sha256(weight.float().contiguous().cpu().numpy().data).digest()
    if isinstance(twin, GenerativeTwin):
        return _Behaviour(exact | {"reply": twin.ask(canvas, _TEXT_QUERY)}, np.zeros(1))
    query = twin.class_query(DEMONSTRATION_CLASSES, TEMPLATES[:1]) if isinstance(twin, ContrastiveTwin) else Query()
    return _Behaviour(exact, np.array(twin.ask(canvas, query)))


def _difference(adapted: _Behaviour, stored: _Behaviour) -> float:
    """The largest difference in a logit, as a share of their range. Raises `AuditError` if the models differ."""
    for name in sorted(adapted.exact.keys() | stored.exact.keys()):
        if adapted.exact.get(name) != stored.exact.get(name):
            raise AuditError(f"The merged checkpoint does not load as the adapted model: its {name} differs.")
    error = float(np.abs(stored.logits - adapted.logits).max() / max(np.ptp(adapted.logits), 1))
    if not error <= _TOLERANCE:
        raise AuditError(
            f"The merged checkpoint's logits differ from the adapted model's by {error:.2g} of their range."
        )
    return error
