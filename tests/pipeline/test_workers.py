"""On a real Ray cluster of two nodes. Each has a cache of its own, and its workers are sent the model."""

import os
import threading
import time
from importlib import import_module
from unittest.mock import patch

import psutil
import pytest

from audit import api
from audit.pipeline.workers import pool
from audit.pipeline.workers.connection import confined
from audit.results.journals import JournalFolder
from audit.results.store import RunFolder
from audit.victims.local_triton.process import check_ports
from tests.support.listeners import After
from tests.support.teaching import write_scenes

pytestmark = pytest.mark.slow

EXACT = {"batch_size": 1, "precision": "fp32"}


def descendants(word):
    return [
        p for p in psutil.Process().children(recursive=True) if p.status() != "zombie" and word in " ".join(p.cmdline())
    ]


def kill_a_busy_worker():
    """From a thread of its own: while an image is being recorded, both workers may be waiting for that to end."""
    while not (busy := descendants("ray::Worker.call")):
        time.sleep(0.02)
    busy[0].kill()


def records(folder):
    return {source: s.model_dump(exclude={"seconds"}) for source, s in RunFolder(folder).read_samples().items()}


@pytest.fixture
def run(tiny, vit_server, tmp_path):
    def start(out, listener=None, **options):
        defaults = {"data": write_scenes(tmp_path / "frames", 12), "endpoint": vit_server.grpc_url} | EXACT
        return api.run(tiny("vit").run_settings(**defaults | options, out=tmp_path / out), listener)

    return start


def test_workers_alone_start_a_ray_that_keeps_to_this_machine(run):
    seen = {}

    def look():
        rays = [*descendants("gcs_server"), *descendants("ray::")]
        seen["hosts"] = {c.laddr.ip for p in rays for c in p.net_connections() if c.status == "LISTEN"}
        seen["dashboards"] = descendants("dashboard/dashboard.py")

    assert run("run", After(1, look), workers=1, endpoint=None, limit=2).summary.n_success == 2
    assert seen["hosts"] and seen["hosts"] <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not seen["dashboards"] and not descendants("raylet")


def test_what_cannot_work_is_refused_before_ray_starts(run):
    with pytest.raises(api.InputError, match="Cannot join Ray at"):
        run("run", workers=1, ray_address=f"127.0.0.1:{check_ports(0)[0]}")
    with pytest.raises(api.InputError, match="Lower --workers"):
        run("run", workers=10_000)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # Only now, because Ray must first be imported by the audit's own package.
    from ray.cluster_utils import Cluster

    cluster, caches = Cluster(), [tmp_path_factory.mktemp("node") for _ in range(2)]
    with confined() as options:
        for cache in caches:
            with patch.dict(os.environ, AUDIT_CACHE=str(cache)):
                cluster.add_node(num_cpus=1, **options)
        cluster.caches = caches
        yield cluster
        cluster.shutdown()


def test_results_equal_one_process_even_if_a_worker_is_killed(run, cluster):
    listener = After(3, threading.Thread(target=kill_a_busy_worker, daemon=True).start)
    options = {"attack": "infrapatch", "area": 0.05, "limit": 8}
    spread, alone = (
        run("spread", listener, workers=2, ray_address=cluster.address, **options),
        run("alone", **options),
    )
    assert any("worker was lost" in line for line in listener.said)
    assert records(spread.folder) == records(alone.folder)
    assert (spread.summary.verdict, api.verify(spread.folder).problems) == ("MEASURED", [])
    for cache in cluster.caches:
        (weights,) = cache.glob("shipped/*/model.safetensors")
        assert not weights.is_symlink()


def test_a_stopped_run_keeps_what_its_worker_had_done(run, cluster, tmp_path, monkeypatch):
    free, write, written = pool.Pool._free_when_ready, JournalFolder.write, []

    def write_at_once(self, worker):
        worker.run.remote(lambda: setattr(import_module("audit.attacks.journal"), "WRITE_EVERY", 0))
        free(self, worker)

    def stop_after_200(folder, entries):
        write(folder, entries)
        written.append(entries)
        if len(written) == 200:
            raise api.AuditError("stopped")

    monkeypatch.setattr(pool, "HAND_OVER_EVERY", 0.05)
    monkeypatch.setattr(pool.Pool, "_free_when_ready", write_at_once)
    options = {"attack": "infrapatch", "area": 0.002, "limit": 1}
    alone, options = run("alone", **options), options | {"workers": 1, "ray_address": cluster.address}
    monkeypatch.setattr(JournalFolder, "write", stop_after_200)
    with pytest.raises(api.AuditError, match="stopped"):
        run("stopped", **options)
    assert not records(tmp_path / "stopped")
    assert records(run("stopped", **options).folder) == records(alone.folder)
    # The recipe's 340 updates and 5 forward passes, each computed once.
    assert len(written) == 345


@pytest.mark.parametrize(
    "options",
    [
        {"universal": True, "robust": True},
        {"goal": "hide", "target": "cat", "shrink": True, "limit": 2},
        {"consistency": 0.2, "guard": {"threshold": 0.55}, "endpoint": None},
    ],
)
def test_workers_give_the_same_records_under_every_threat(run, cluster, options):
    alone, shared = (
        run(out, **{"limit": 4} | options | more)
        for out, more in (("alone", {}), ("shared", {"workers": 1, "ray_address": cluster.address}))
    )
    assert records(alone.folder) == records(shared.folder) and alone.summary.n_valid


def test_a_study_outlives_a_node(run, tiny, vit_server, cluster, tmp_path):
    model, alone = tiny("vit"), run("alone", seed=1, data_seed=0)
    (tmp_path / "study.toml").write_text(
        f"[models.vit]\nmodel = '{model.folder}'\nadapter = '{model.adapter}'\narea = 0.2\ndata = 'frames'\n"
        f"endpoint = '{vit_server.grpc_url}'\n[[matrix]]\nseeds = [0, 1, 2, 3]"
    )

    class Saboteur(api.Listener):
        def say(self, message):
            if message.startswith("[1/4]"):
                cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)

    options = {"workers": 2, "ray_address": cluster.address, "out": tmp_path / "study"} | EXACT
    result = api.study(api.Study.load(tmp_path / "study.toml", **options), Saboteur())
    assert (result.record.verdict, cluster.worker_nodes) == ("MEASURED", set())
    assert records(result.folder / "cells" / result.record.cells[1].name) == records(alone.folder)
