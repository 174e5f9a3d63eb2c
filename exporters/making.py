"""Making an export from a twin. Unlike finding one in the cache, this needs torch."""

from dataclasses import replace
from pathlib import Path

from audit.twins.base import Twin
from audit.twins.classifiers import ContrastiveTwin, FixedLabelClassifier
from audit.twins.factory import load_twin
from audit.twins.generative import GenerativeTwin
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.loading.placement import Placement, free_bytes, release_memory, twin_bytes
from exporters.graphs import graphs_of, write_graph
from exporters.parity import Reference, check_parity, take_reference
from exporters.repository import VERSION, write_configs, write_runtime
from model_repo.manifest import INSTRUCTION_TOKENIZER, TOKENIZER, Manifest


def make_export(checkpoint: Checkpoint, root: Path, placement: Placement, parameters: float) -> float:
    """Writes a model repository at `root`. Returns its largest error beside PyTorch, or raises `ParityError`."""
    reference = _write(checkpoint, root, placement, parameters)
    release_memory()
    return check_parity(root / checkpoint.served_name / VERSION, reference, placement.precision, placement.device)


def _write(checkpoint: Checkpoint, root: Path, placement: Placement, parameters: float) -> Reference:
    device, reference = placement.device, None
    if placement.precision == "fp16":
        # Some models overflow in fp16, and PyTorch in fp16 would agree with their wrong answers.
        wide = "fp32" if twin_bytes(parameters, "fp32") < free_bytes(device) else "bf16"
        reference = take_reference(load_twin(checkpoint, device, wide))
        release_memory()
    twin = load_twin(checkpoint, device, placement.precision)
    folder = write_runtime(root, checkpoint.served_name)
    manifest = _write_manifest(twin, folder, placement.kind)
    write_configs(root, checkpoint.served_name, manifest, "python", checkpoint.digest, checkpoint.adapter_digest)
    reference = reference or take_reference(twin)
    for spec in graphs_of(twin):
        write_graph(twin, spec, folder)
    return reference


def _write_manifest(twin: Twin, folder: Path, device: str) -> Manifest:
    """With the tokenizers that it needs."""
    manifest = Manifest(twin.checkpoint.family.kind, device, twin.preprocessing)
    if isinstance(twin, GenerativeTwin):
        manifest = replace(manifest, prompt_format=twin.prompter.form)
        twin.prompter.tokenizer.save(str(folder / TOKENIZER))
        if twin.prompter.instruction_tokenizer:
            twin.prompter.instruction_tokenizer.save(str(folder / INSTRUCTION_TOKENIZER))
    elif isinstance(twin, ContrastiveTwin):
        manifest = replace(manifest, logit_scale=twin.logit_scale, logit_bias=twin.logit_bias)
    elif isinstance(twin, FixedLabelClassifier):
        manifest = replace(manifest, classes=len(twin.labels))
    manifest.write(folder)
    return manifest
