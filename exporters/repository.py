"""The files of a Triton model repository, around the graphs."""

import shlex
import shutil
from pathlib import Path

import jinja2

import model_repo
from model_repo.manifest import Manifest, requirements

VERSION = "1"

_RUNTIME = Path(model_repo.__file__).parent


def write_runtime(root: Path, name: str) -> Path:
    """Copies the code that Triton runs into the model's folder, and returns that."""
    folder = root / name / VERSION
    ignored = shutil.ignore_patterns("__pycache__", "templates", "model.py")
    shutil.copytree(_RUNTIME, folder / "model_repo", ignore=ignored, copy_function=shutil.copyfile)
    shutil.copyfile(_RUNTIME / "model.py", folder / "model.py")
    return folder


def write_native_repository(exported: Path, root: Path, name: str, weights: str, adapter: str | None) -> None:
    """A single-graph classifier for Triton's own onnxruntime backend, from its folder in an export."""
    # That backend takes a graph with external data as a folder of the graph's name.
    graph = root / name / VERSION / "model.onnx"
    graph.mkdir(parents=True)
    for path in exported.glob("model.onnx*"):
        shutil.copyfile(path, graph / path.name)
    write_configs(root, name, Manifest.read(exported), "onnxruntime", weights, adapter)


def write_configs(root: Path, name: str, manifest: Manifest, backend: str, weights: str, adapter: str | None) -> None:
    cuda = manifest.device != "cpu"
    # Only our Python runtime can resize.
    inputs, outputs = manifest.signature(resizes=backend == "python")
    values = {
        "name": name,
        "backend": backend,
        "inputs": inputs,
        "outputs": outputs,
        "cuda": cuda,
        "weights": weights,
        "adapter": adapter or "",
        "requirements": shlex.join(requirements(cuda)),
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_RUNTIME / "templates"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    for path in (root / name / "config.pbtxt", root / "Dockerfile"):
        path.write_text(templates.get_template(path.name).render(values), encoding="utf-8")
