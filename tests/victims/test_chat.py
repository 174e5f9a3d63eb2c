"""The OpenAI protocol, against `transformers serve`."""

import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest

from audit import api
from audit.twins.factory import load_twin
from audit.twins.loading.checkpoint import locate
from audit.twins.processors import load_processor
from audit.victims.local_triton.process import check_ports

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url():
    (port,) = check_ports(0)
    command = [Path(sys.executable).with_name("transformers"), "serve", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, "--device", "cpu"], stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(httpx2.TransportError):
                    httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def failures(tiny, url, **options):
    settings = tiny("smolvlm").run_settings(adapter=None, endpoint=url, protocol="openai", **options)
    return [check.name for check in api.check(settings) if check.failed]


def test_the_twin_follows_the_servers_tiling_and_system_prompt(tiny, url):
    assert failures(tiny, url, system_prompt="Answer in infrared") == []
    assert failures(tiny, url, processor={"image_splitting": False}) == ["agreement"]


def test_an_attack_on_the_source_image_succeeds(tiny, url, scenes, tmp_path):
    model = tiny("smolvlm")
    merged = shutil.copytree(model.folder, tmp_path / "merged")
    load_twin(locate(str(model.folder), model.adapter)).model.save_pretrained(merged)
    processor = load_processor(merged)
    processor.image_processor.do_image_splitting = False
    processor.save_pretrained(merged)
    options = {"endpoint": url, "protocol": "openai", "served_model": str(merged), "area": 0.25}
    settings = model.run_settings(data=scenes, out=tmp_path / "run", processor={"image_splitting": False}, **options)
    summary = api.run(settings).summary
    assert (summary.n_success, summary.verdict) == (4, "MEASURED"), summary.reason


def test_an_attack_that_needs_scores_is_refused(tiny, url, tmp_path):
    options = {"adapter": None, "endpoint": url, "protocol": "openai", "attack": "hcb", "out": tmp_path / "run"}
    with pytest.raises(api.InputError, match=r"hcb follows the victim's scores.*returns only text"):
        api.run(tiny("smolvlm").run_settings(**options))
    assert not (tmp_path / "run").exists()
