"""The exported Dockerfile's one step that can fail, its `pip install`, resolved for the image without building it."""

import re
import shlex
import subprocess

import pytest

from audit import api
from model_repo.manifest import requirements
from tests.support.environments import installed

pytestmark = pytest.mark.slow


def system_of(image):
    """Python and glibc, from build.py and docs/introduction/compatibility.md in Triton's sources."""
    release = re.fullmatch(r"nvcr\.io/nvidia/tritonserver:(\d\d\.\d\d)-py3", image)[1]
    assert release <= "26.07", "Look this release up."
    return ("3.12", "2_39") if release >= "24.11" else ("3.10", "2_35")


@pytest.mark.parametrize(("machine", "cuda"), [("x86_64", False), ("aarch64", False), ("x86_64", True)])
def test_the_pins_have_wheels_for_the_images_python(tiny, machine, cuda):
    dockerfile = (api.export(tiny("vit").settings).root / "Dockerfile").read_text()
    python, glibc = system_of(re.search(r"^FROM (\S+)", dockerfile, re.MULTILINE)[1])
    pins = shlex.split(re.search(r"^RUN pip install .*:all: (.*)", dockerfile, re.MULTILINE)[1])
    assert pins == requirements(cuda=False)
    system = ["--python-version", python, "--python-platform", f"{machine}-manylinux_{glibc}"]
    command = [installed("uv") / "uv", "pip", "compile", "-", "--only-binary", ":all:", *system]
    resolved = subprocess.run(command, input="\n".join(requirements(cuda)), capture_output=True, text=True)
    assert resolved.returncode == 0, resolved.stderr
    assert "\nnumpy==1." in resolved.stdout
