"""Starting tritonserver on loopback, and making sure that it ends with us."""

import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from audit.errors import AuditError, InputError
from audit.victims.local_triton.environment import (
    ServerEnvironment,
    TritonUnavailable,
    container_advice,
    server_environment,
)

HOST = "127.0.0.1"
STOP_SECONDS, STARTUP_SECONDS, STARTUP_SECONDS_PER_GB = 10, 60, 30

# PR_SET_PDEATHSIG: the kernel ends the server even if we are killed outright.
_DIE_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15);"
    "os.getppid() == int(sys.argv[1]) and os.execv(sys.argv[2], sys.argv[2:])"
)


@dataclass(frozen=True)
class LocalServer:
    http_port: int
    grpc_port: int
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def http_url(self) -> str:
        return f"http://{HOST}:{self.http_port}"

    @property
    def grpc_url(self) -> str:
        return f"grpc://{HOST}:{self.grpc_port}"

    def wait(self) -> None:
        """Blocks for as long as the server runs."""
        raise AuditError(f"Triton stopped with exit status {self.process.wait()}: {_cause(self.log)}")


@contextmanager
def serve_repository(
    repository: Path, say: Callable[[str], None], http_port: int = 0, grpc_port: int = 0, device: str = "auto"
) -> Iterator[LocalServer]:
    """Serves a model repository for the length of the block. Triton is installed first, if need be."""
    with container_advice(repository):
        environment = server_environment(_requirements(repository), say)
        gigabytes = sum(path.stat().st_size for path in repository.rglob("*.onnx*")) / 1e9
        deadline = STARTUP_SECONDS + STARTUP_SECONDS_PER_GB * gigabytes
        with run_server(environment, repository, deadline, http_port, grpc_port, device) as server:
            yield server


@contextmanager
def run_server(
    environment: ServerEnvironment,
    repository: Path,
    deadline: float,
    http_port: int = 0,
    grpc_port: int = 0,
    device: str = "auto",
) -> Iterator[LocalServer]:
    """Port 0 picks a free one. The server ends with the block, or with the thread that started it."""
    http_port, grpc_port = check_ports(http_port, grpc_port)
    command = [
        *(sys.executable, "-I", "-c", _DIE_WITH_PARENT, str(os.getpid())),
        str(environment.triton / "bin" / "tritonserver"),
        f"--model-repository={repository.absolute()}",
        f"--backend-directory={environment.triton / 'backends'}",
        *(f"--http-address={HOST}", f"--http-port={http_port}"),
        *(f"--grpc-address={HOST}", f"--grpc-port={grpc_port}"),
        "--allow-metrics=false",
        "--disable-auto-complete-config",
        "--exit-timeout-secs=5",
    ]
    with tempfile.NamedTemporaryFile(prefix="triton-", suffix=".log") as log:
        process = subprocess.Popen(
            command,
            env=environment.variables() | _only_gpu(device),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            server = LocalServer(http_port, grpc_port, process, Path(log.name))
            _await_ready(server, deadline)
            yield server
        finally:
            _stop(process)


def _only_gpu(device: str) -> dict[str, str]:
    """An export runs on the first GPU that it sees, so for `cuda:N` the server sees that one alone."""
    if not (number := device.partition(":")[2]):
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[int(number)] if visible else number}


def check_ports(*wanted: int) -> list[int]:
    """The ports, with a free one in place of each 0."""
    with ExitStack() as held:
        ports = []
        for port in wanted:
            try:
                ports.append(held.enter_context(socket.create_server((HOST, port))).getsockname()[1])
            except (OSError, OverflowError) as error:
                raise InputError(f"Port {port} on {HOST} is in use or not allowed.") from error
        return ports


def _await_ready(server: LocalServer, deadline: float) -> None:
    give_up = time.monotonic() + deadline
    while not _is_ready(server.http_port):
        if b"error while loading shared libraries" in server.log.read_bytes():
            raise TritonUnavailable(f"Triton cannot start here: {_cause(server.log)}")
        if server.process.poll() is not None:
            raise AuditError(f"Triton did not start: {_cause(server.log)}")
        if time.monotonic() > give_up:
            raise AuditError(f"Triton was not ready after {deadline:g} s: {_cause(server.log)}")
        time.sleep(0.05)


def _is_ready(port: int) -> bool:
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(HOST, port, 2)) as link,
    ):
        link.request("GET", "/v2/health/ready")
        return link.getresponse().status == http.HTTPStatus.OK
    return False


def _cause(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines() or ["its log is empty"]
    # Without a GPU the server logs harmless errors about CUDA.
    errors = [line for line in lines if re.match(r"E\d{4} |.*error while", line) and "Cuda" not in line]
    return (errors or lines[-1:])[0].split("] ", 1)[-1].split("\\n")[0].strip('"')


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _requirements(repository: Path) -> list[str]:
    from model_repo.manifest import MANIFEST, Manifest, requirements

    manifests = [Manifest.read(path.parent) for path in repository.glob(f"*/*/{MANIFEST}")]
    return requirements(cuda=any(manifest.device != "cpu" for manifest in manifests))
