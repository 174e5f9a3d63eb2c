"""The Python environment that holds tritonserver. It cannot share ours, because it needs numpy 1."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from audit.config.settings import ModelSettings
from audit.errors import AuditError
from audit.files import cache_folder, json_digest, locked_for_writing

TRITON_WHEEL = "nvidia-pytriton==0.7.0"
PYTHONS = ("3.11", "3.12")
GLIBC = (2, 35)

_DESCRIBE = (
    "import json, sys, sysconfig as c;"
    "print(json.dumps([sys.executable, c.get_python_version(), c.get_config_var('LIBDIR')]))"
)


class TritonUnavailable(AuditError):
    """This machine cannot run the wheel's server."""


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: str
    library_folder: str


@dataclass(frozen=True)
class ServerEnvironment:
    root: Path
    python: Interpreter

    @property
    def packages(self) -> Path:
        return self.root / "lib" / f"python{self.python.version}" / "site-packages"

    @property
    def triton(self) -> Path:
        return self.packages / "pytriton" / "tritonserver"

    def variables(self) -> dict[str, str]:
        """The server's environment. Its backend takes Python from PATH, and hangs if it cannot link libpython."""
        hidden = ("AUDIT_", "PYTHONHOME", "PYTHONPATH")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
        libraries = [self.python.library_folder, str(self.packages / "nvidia_pytriton.libs")]
        return inherited | {
            "PATH": os.pathsep.join([str(self.root / "bin"), os.environ.get("PATH", os.defpath)]),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [*libraries, os.environ.get("LD_LIBRARY_PATH")])),
            "PYTHONDONTWRITEBYTECODE": "1",
        }


def find_interpreter() -> Interpreter:
    """A Python that the server can embed. Raises `TritonUnavailable` with the reason if there is none."""
    libc, libc_version = platform.libc_ver()
    if sys.platform != "linux" or libc != "glibc" or tuple(map(int, libc_version.split(".")[:2])) < GLIBC:
        found = f"{platform.system()} {libc} {libc_version}".strip()
        raise TritonUnavailable(f"Triton needs Linux with glibc {GLIBC[0]}.{GLIBC[1]} or later, not {found}.")
    for command in filter(None, [sys.executable, *(shutil.which(f"python{v}") for v in PYTHONS)]):
        described = subprocess.run([command, "-c", _DESCRIBE], capture_output=True, check=False)
        if described.returncode == 0:
            python = Interpreter(*json.loads(described.stdout))
            library = Path(python.library_folder, f"libpython{python.version}.so.1.0")
            if python.version in PYTHONS and library.exists():
                return python
    raise TritonUnavailable(f"Triton needs Python {' or '.join(PYTHONS)} on PATH, with its shared libpython.")


def server_environment(requirements: Sequence[str], say: Callable[[str], None]) -> ServerEnvironment:
    """The environment with these packages. It is installed on first use, and kept in the cache."""
    python = find_interpreter()
    key = json_digest([TRITON_WHEEL, requirements, python.version, python.library_folder])
    environment = ServerEnvironment(cache_folder() / "triton" / key[:16], python)
    root, complete = environment.root, environment.root / "complete"
    with nullcontext() if complete.exists() else locked_for_writing(root):
        if not complete.exists():
            say("Installing NVIDIA's Triton server into an environment of its own. This happens once.")
            install = [str(root / "bin" / "python"), "-m", "pip", "install", "--quiet"]
            _run([str(Path(python.executable).resolve()), "-m", "venv", "--clear", str(root)])
            _run([*install, *requirements])
            _run([*install, "--no-deps", TRITON_WHEEL])
            stub = environment.triton / "python_backend_stubs" / python.version / "triton_python_backend_stub"
            shutil.copy(stub, environment.triton / "backends" / "python")
            complete.touch()
    return environment


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = (done.stdout + done.stderr).strip().splitlines() or ["no output"]
        cause = next((line for line in lines if line.startswith("ERROR")), lines[-1])
        raise TritonUnavailable(f"Installing Triton failed: {cause.rstrip('.')}.")


@contextmanager
def container_advice(what: ModelSettings | Path) -> Iterator[None]:
    """Where Triton cannot run on this machine, say how it can in a container."""
    try:
        yield
    except TritonUnavailable as error:
        folder = str(what) if isinstance(what, Path) else "model-repository"
        steps = [] if isinstance(what, Path) else [["audit", "export", "--model", what.model, "--out", folder]]
        for name in ("adapter", "consistency"):
            if value := getattr(what, name, None):
                steps[0] += [f"--{name}", str(value)]
        gpus = ["--gpus", "all"] if _uses_gpu(what) else []
        if not isinstance(what, Path):
            # Named, so that the export and the container agree.
            steps[0] += ["--device", "cuda" if gpus else "cpu"]
        steps.append(["docker", "build", "-t", "audited-model", folder])
        steps.append(["docker", "run", "--rm", *gpus, "--shm-size", "1g", "-p", "127.0.0.1:8001:8001", "audited-model"])
        command = " && ".join(map(shlex.join, steps))
        raise TritonUnavailable(
            f"{error} Run `{command}` instead, and audit it with --endpoint grpc://127.0.0.1:8001."
        ) from error


def _uses_gpu(what: ModelSettings | Path) -> bool:
    if isinstance(what, Path):
        return (dockerfile := what / "Dockerfile").is_file() and "--gpus" in dockerfile.read_text(encoding="utf-8")

    import onnxruntime

    has_gpu = "CUDAExecutionProvider" in onnxruntime.get_available_providers() and bool(shutil.which("nvidia-smi"))
    return has_gpu if what.device == "auto" else what.device != "cpu"
