"""The real MLServer, in an environment of its own, with the model of docs/mlserver.md and some others."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx2

from audit.victims.local_triton.environment import find_interpreter
from audit.victims.local_triton.process import check_ports
from model_repo.manifest import requirements
from tests.support.environments import installed

PAGE = (Path(__file__).parents[2] / "docs" / "mlserver.md").read_text()


def write_documented(folder, exported):
    """The page's files, around an export's graph."""
    folder.mkdir(parents=True)
    for graph in exported.glob("model.onnx*"):
        shutil.copy(graph, folder)
    (folder / "classifier.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    (folder / "model-settings.json").write_text(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1])


def write_model(root, name, kind, exported, version=None, **settings):
    """A model of the class `kind` in mlserver_models.py."""
    folder = root / f"{name}-{version}" / name
    folder.mkdir(parents=True)
    parameters = {"version": version, "extra": {"weights": str(exported)}}
    own = {"name": name, "implementation": f"tests.support.mlserver_models.{kind}", "parameters": parameters}
    (folder / "model-settings.json").write_text(json.dumps(own | settings))


@contextmanager
def mlserver(root, **settings):
    http, grpc = check_ports(0, 0)
    documented = json.loads(re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)[1])
    (root / "settings.json").write_text(json.dumps(documented | {"http_port": http, "grpc_port": grpc} | settings))
    urls = SimpleNamespace(http=f"http://127.0.0.1:{http}", grpc=f"grpc://127.0.0.1:{grpc}", http_port=http)
    # It takes no newer Python than Triton does.
    needs = re.search(r"mlserver==\S+", PAGE)[0], *requirements(cuda=False)[1:]
    command, log = [installed(*needs, python=find_interpreter().executable) / "mlserver", "start", root], root / "log"
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with log.open("w") as out, subprocess.Popen(command, cwd=root, env=variables, stdout=out, stderr=out) as server:
        try:
            give_up = time.monotonic() + 120
            while not _is_ready(urls.http):
                assert server.poll() is None and time.monotonic() < give_up, log.read_text()
                time.sleep(0.2)
            yield urls
        finally:
            server.kill()


def _is_ready(url):
    with suppress(httpx2.TransportError):
        index = httpx2.post(f"{url}/v2/repository/index", json={}, trust_env=False).json()
        ready = httpx2.get(f"{url}/v2/health/ready", trust_env=False).is_success
        return ready and all(entry["state"] == "READY" for entry in index)
    return False
