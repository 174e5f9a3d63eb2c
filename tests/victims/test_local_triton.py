import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from audit import api
from audit.victims.local_triton import environment
from audit.victims.local_triton.process import serve_repository

pytestmark = pytest.mark.slow


@pytest.fixture
def repository(tiny, tmp_path):
    return shutil.copytree(api.export(tiny("vit").settings).root, tmp_path / "repository")


def test_it_is_nvidias_server_and_listens_on_loopback_only(vit_server):
    process = psutil.Process(vit_server.process.pid)
    assert process.name() == "tritonserver"
    listening = [link.laddr for link in process.net_connections() if link.status == psutil.CONN_LISTEN]
    assert {(ip.removeprefix("::ffff:"), port) for ip, port in listening} == {
        ("127.0.0.1", vit_server.http_port),
        ("127.0.0.1", vit_server.grpc_port),
    }


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_server_ends_with_the_command(repository, stop):
    command = [sys.executable, "-m", "audit", "serve", repository, "--http-port", "0", "--grpc-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as audit:
        assert "Triton is ready" in audit.stdout.readline()
        children = psutil.Process(audit.pid).children(recursive=True)
        audit.send_signal(stop)
    assert len(children) >= 2
    assert audit.returncode == (-stop if stop == signal.SIGKILL else 0)
    for _ in range(200):
        _, children = psutil.wait_procs([child for child in children if is_running(child)], timeout=0.1)
    assert not children


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_model_that_cannot_load_gives_the_cause(repository):
    (repository / "vit" / "1" / "model.onnx").write_bytes(b"damaged")
    with pytest.raises(api.AuditError, match=r"did not start.*Protobuf parsing failed"), api.serve(repository):
        pass


def test_a_start_that_hangs_meets_the_deadline(repository, monkeypatch):
    (repository / "vit" / "1" / "model.py").write_text("import time\ntime.sleep(600)\n")
    monkeypatch.setattr("audit.victims.local_triton.process.STARTUP_SECONDS", 1)
    monkeypatch.setattr("audit.victims.local_triton.process.STOP_SECONDS", 0.5)
    before = psutil.Process().children(recursive=True)
    with pytest.raises(api.AuditError, match="not ready after"), api.serve(repository):
        pass
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_a_port_in_use_is_named(repository, vit_server):
    with (
        pytest.raises(api.InputError, match=f"Port {vit_server.http_port}"),
        api.serve(repository, vit_server.http_port),
    ):
        pass


@pytest.mark.parametrize(("device", "gpus"), [("cpu", ""), ("cuda", "--gpus all ")])
def test_where_it_cannot_run_it_gives_the_container_command(tiny, monkeypatch, device, gpus):
    monkeypatch.setattr(environment, "GLIBC", (99, 0))
    advice = rf"needs Linux with glibc.*audit export.*--device {device}.*docker build.*docker run --rm {gpus}--shm"
    with pytest.raises(api.AuditError, match=advice):
        api.run(tiny("vit").run_settings(endpoint="local", device=device))


@pytest.mark.parametrize(("visible", "expected"), [("", "1"), ("4,6", "6")])
def test_a_server_for_one_gpu_sees_that_one_alone(tiny, monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with serve_repository(api.export(tiny("vit").settings).root, print, device="cuda:1") as server:
        assert psutil.Process(server.process.pid).environ()["CUDA_VISIBLE_DEVICES"] == expected
