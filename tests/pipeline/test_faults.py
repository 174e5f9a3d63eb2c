"""Kills, outages and a full disk lose no finished image, and the same --out completes the run."""

import errno
import json
import multiprocessing
import os
import random
import resource
import shlex
import signal
import sys
import threading
import time
from contextlib import ExitStack

import psutil
import pytest

from audit import api
from audit.cli.main import main
from audit.errors import VictimDown
from audit.results.store import RunFolder
from tests.support.gateway import gateway
from tests.support.listeners import After, interrupt
from tests.support.teaching import write_scenes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def processes():
    """Real processes that start with torch already imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["audit.api", "audit.pipeline.run", "audit.twins.loading.adapter", "exporters.making"]
    )
    return context


def finished(out):
    lines = (out / "samples.jsonl").read_bytes().split(b"\n")[:-1] if (out / "samples.jsonl").exists() else []
    return [line for line in lines if json.loads(line)["status"] != "error"]


def test_twenty_random_kills_lose_nothing(tiny, vit_server, processes, tmp_path):
    out, rng, kept = tmp_path / "run", random.Random(0), []
    data = write_scenes(tmp_path / "data", 150)
    settings = tiny("vit").run_settings(data=data, out=out, endpoint=vit_server.grpc_url, batch_size=2)
    paced = settings.model_copy(update={"requests_per_second": 100})
    for kill in range(20):
        process = processes.Process(target=api.run, args=[paced])
        process.start()
        # Some die as they start, and the others among the images.
        while process.is_alive() and not (len(finished(out)) > len(kept) if kill % 4 else out.exists()):
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.15 if kill % 4 else 0.6))
        os.kill(process.pid, rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT]))
        # Python drops a Ctrl-C that lands in a finaliser.
        process.join(2)
        process.kill()
        process.join()
        assert process.exitcode
        assert finished(out)[: len(kept)] == kept
        kept = finished(out)
    summary = api.run(settings).summary
    assert (summary.n_success, summary.verdict, len(finished(out))) == (150, "MEASURED", 150)
    assert finished(out)[: len(kept)] == kept


def test_a_full_disk_names_the_file_and_loses_nothing(tiny, tmp_path):
    out, limits = tmp_path / "run", resource.getrlimit(resource.RLIMIT_FSIZE)
    settings = tiny("vit").run_settings(data=write_scenes(tmp_path / "data", 20), out=out)

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, ((out / "samples.jsonl").stat().st_size + 700, limits[1]))

    listener = After(10, fill_the_disk)
    try:
        with pytest.raises(OSError, match=r"samples\.jsonl"):
            api.run(settings, listener)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (out / "samples.jsonl").read_bytes().endswith(b"\n")
    assert "To resume" in listener.said[-1]
    assert (api.run(settings).summary.n_success, len(finished(out))) == (20, 20)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_server_that_restarts_costs_no_image(tiny, tmp_path, protocol):
    model, data = tiny("vit"), write_scenes(tmp_path / "data", 8)
    with ExitStack() as first:
        server, done = first.enter_context(api.serve(model.settings)), threading.Event()

        def come_back():
            with api.serve(model.settings, server.http_port, server.grpc_port):
                done.wait()

        second = threading.Thread(target=come_back)

        def crash():
            server.process.kill()
            first.close()
            second.start()

        settings = model.run_settings(data=data, out=tmp_path / "run", endpoint=getattr(server, f"{protocol}_url"))
        try:
            summary = api.run(settings.model_copy(update={"batch_size": 2}), After(3, crash)).summary
        finally:
            done.set()
    second.join()
    assert (summary.n_success, summary.verdict) == (8, "MEASURED")


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_stalled_server_stops_the_run_with_the_command_that_resumes_it(
    tiny, vit_server, tmp_path, monkeypatch, protocol
):
    server, out = psutil.Process(vit_server.process.pid), tmp_path / "a run"
    options = {"endpoint": getattr(vit_server, f"{protocol}_url"), "timeout": 1, "batch_size": 2, "out": out}
    listener = After(3, server.suspend)
    try:
        with pytest.raises(VictimDown, match=r"stays down.*no reply within 1 s"):
            api.run(tiny("vit").run_settings(data=write_scenes(tmp_path / "data", 8), **options), listener)
    finally:
        server.resume()
    assert [sample.status for sample in RunFolder(out).read_samples().values()] == ["success"] * 3 + ["error"]
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", shlex.split(listener.said[-1].removeprefix("To resume: ")))
    with pytest.raises(SystemExit, match="0"):
        main()
    assert len(finished(out)) == 8


def test_secrets_reach_the_server_and_nothing_else(tiny, vit_server, tmp_path, monkeypatch, capfd):
    secrets, out = {"AUDIT_TOKEN": "s3cr3t-t0ken", "AUDIT_HEADER_X_API_KEY": "k3y-of-the-gateway"}, tmp_path / "run"
    for name, secret in secrets.items():
        monkeypatch.setenv(name, secret)
    model, data = tiny("vit"), write_scenes(tmp_path / "data", 12)
    with gateway(vit_server.http_port) as proxy:
        proxy.intercept = lambda request: len(proxy.seen) == 16 and request.answer(500, str(request.headers).encode())
        options = {"model": model.folder, "adapter": model.adapter, "area": 0.2, "data": data, "out": out}
        arguments = [f"--{name}={value}" for name, value in (options | {"endpoint": proxy.url}).items()]
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        monkeypatch.setattr(sys, "argv", ["audit", "run", *arguments])
        with pytest.raises(SystemExit, match="4"):
            main()
    sent = {(headers["authorization"], headers["x-api-key"]) for _, _, headers in proxy.seen}
    assert sent == {("Bearer s3cr3t-t0ken", "k3y-of-the-gateway")}
    written = b"".join(path.read_bytes() for path in out.rglob("*.*")) + "".join(capfd.readouterr()).encode()
    assert b"x-api-key: ***" in written
    assert not any(secret.encode() in written for secret in secrets.values())


def test_secrets_in_the_settings_are_sent_and_never_stored(foreign, scenes, tmp_path):
    foreign.behave("vllm")
    out, token, key, bodies = tmp_path / "run", "Zk93bq1XpT7", "k3y-in-the-body", []

    def check_token(request):
        bodies.append(request.body)
        if len(bodies) == 40:
            return request.answer(400, request.path.encode() + key.encode())
        assert request.path.startswith(f"/{token}/")
        request.path = request.path.removeprefix(f"/{token}")

    with gateway(foreign.server.http_port) as proxy:
        proxy.intercept = check_token
        decoding = {"api_key": key, "top_k": 1}
        settings = foreign.settings("vllm", endpoint=f"{proxy.url}/{token}", decoding=decoding, data=scenes, out=out)
        with pytest.raises(KeyboardInterrupt):
            api.run(settings, listener := After(2, interrupt))
        with pytest.raises(api.InputError, match="Give --endpoint again"):
            api.run(api.Settings.load(out / "audit.toml", out=out))
        result = api.run(settings)
    assert (result.summary.n_success, any(key.encode() in body for body in bodies)) == (4, True)
    shown = b"".join(path.read_bytes() for path in out.rglob("*.*")) + f"{listener.said}{result.verdict_line}".encode()
    assert b"***" in shown and token.encode() not in shown and key.encode() not in shown


def test_the_printed_command_resumes_from_any_folder_after_relative_paths(tiny, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = {"model": os.path.relpath(tiny("vit").folder), "data": "scenes", "out": "run"}
    with pytest.raises(KeyboardInterrupt):
        api.run(tiny("vit").run_settings(**paths), listener := After(2, interrupt))
    monkeypatch.chdir(scenes)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", shlex.split(listener.said[-1].removeprefix("To resume: ")))
    with pytest.raises(SystemExit, match="0"):
        main()
    assert len(finished(tmp_path / "run")) == 4


def test_an_extension_keeps_the_result_that_was_signed(tiny, scenes, tmp_path):
    settings = tiny("vit").run_settings(data=scenes, out=tmp_path / "run")
    out = api.run(settings.model_copy(update={"limit": 2})).folder
    digest, signed = (
        api.verify(out).digest,
        {name: (out / name).read_bytes() for name in ("summary.json", "report.pdf")},
    )
    with pytest.raises(KeyboardInterrupt):
        api.run(settings, After(1, interrupt))
    assert {name: (out / name).read_bytes() for name in signed} == signed
    assert api.verify(out) == api.Verification(digest, [])
    result = api.run(settings)
    assert (result.summary.n_success, api.verify(out).digest in result.report.read_text()) == (4, True)
    assert {name: (out / "earlier" / "1" / name).read_bytes() for name in signed} == signed
    assert api.verify(out, digest) == api.verify(out / "earlier" / "1") == api.Verification(digest, [])


def test_a_cache_that_cannot_be_written_still_serves_what_it_has(tiny, vit_server, monkeypatch):
    def refuse(*_, **__):
        # File modes do not bind root, and a read-only mount needs privileges.
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("audit.files.FileLock.acquire", refuse)
    with api.serve(tiny("vit").settings) as server:
        assert server.process.poll() is None
    with pytest.raises(api.InputError, match=r"Read-only file system\. Set AUDIT_CACHE"):
        api.export(tiny("vit").settings.model_copy(update={"consistency": 0.011}))
