"""An export behind a guard. It has the plain export's graphs, so nothing is traced or checked again."""

import shutil
from dataclasses import replace
from pathlib import Path

from audit.files import file_digest, json_digest, link_or_copy, locked_for_writing
from exporters.cache import mark_used
from exporters.export import RECEIPT, Export, Receipt, intact_receipt
from exporters.repository import write_configs
from model_repo.guard import GuardRule
from model_repo.manifest import Manifest


def with_guard(plain: Export, rule: GuardRule | None) -> Export:
    """The export itself without a rule, and otherwise its guarded copy in the cache."""
    if rule is None:
        return plain
    root = plain.root.with_name(f"{plain.receipt.name}-{json_digest([plain.root.name, vars(rule)])[:16]}")
    if not (receipt := intact_receipt(root)):
        with locked_for_writing(root):
            receipt = intact_receipt(root) or _write(plain, rule, root)
    mark_used(root)
    return Export(root, receipt)


def _write(plain: Export, rule: GuardRule, root: Path) -> Receipt:
    shutil.rmtree(root, ignore_errors=True)
    copied = [name for name in plain.receipt.files if ".onnx" not in name]
    for name in plain.receipt.files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copyfile if name in copied else link_or_copy)(plain.root / name, root / name)
    receipt, folder = plain.receipt, Export(root, plain.receipt).model_folder
    manifest = replace(Manifest.read(folder), guard=rule)
    manifest.write(folder)
    write_configs(root, receipt.name, manifest, "python", receipt.weights, receipt.adapter)
    receipt = receipt.model_copy(update={"files": receipt.files | {name: file_digest(root / name) for name in copied}})
    (root / RECEIPT).write_text(receipt.model_dump_json(indent=2), encoding="utf-8")
    return receipt
