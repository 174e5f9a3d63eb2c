"""Follows each recipe of docs/architecture.md, with the very code that the page shows."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers

from audit import api
from audit.attacks import registry as attacks
from audit.config import endpoint as protocols
from audit.twins import registry as families
from audit.victims.embedded import EmbeddedVictim
from tests.support.contexts import make_context
from tests.support.gateway import gateway
from tests.support.tiny import SIDE, SQUASH, TOWER, VISION, save, tokenizer

ROOT = Path(__file__).parents[1]


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Saves the section's file, and adds its entry to the registry."""

    def add(heading, registry, table):
        section = (ROOT / "docs" / "architecture.md").read_text().split(f"### {heading}\n")[1]
        code, entry = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[:2]
        path, listed_in = (Path(block.split()[1].rstrip(",")) for block in (code, entry))
        assert (ROOT / listed_in).samefile(registry.__file__)
        (tmp_path / path.name).write_text(code)
        package = __import__(".".join(path.parent.parts), fromlist=["__path__"])
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
        monkeypatch.delitem(sys.modules, f"{package.__name__}.{path.stem}", raising=False)
        ((name, spec),) = eval(f"{{\n{entry}}}", vars(registry)).items()
        monkeypatch.setitem(table, name, spec)
        return name

    return add


def test_a_new_attack(follow, tiny, scenes, tmp_path):
    name = follow("An attack", attacks, attacks.ATTACKS)
    result = api.run(tiny("vit").run_settings(data=scenes, attack=name, out=tmp_path / "run"))
    assert (result.summary.n_success, api.verify(result.folder).problems) == (4, [])
    assert "no gradients" in result.summary.reason


def test_a_new_protocol(follow, tiny, scenes, tmp_path):
    name, context = follow("A protocol", protocols, protocols.PROTOCOLS), make_context(tiny("vit"))
    assert isinstance(context.victim, EmbeddedVictim)

    def predict(request):
        images = np.array(json.loads(request.body)["instances"], np.uint8)
        logits = np.stack(context.victim.ask(images, context.task.query))
        return request.answer(200, json.dumps({"predictions": logits.tolist()}).encode())

    with gateway(None) as server:
        server.intercept = predict
        result = api.run(
            tiny("vit").run_settings(data=scenes, endpoint=server.url, protocol=name, out=tmp_path / "run")
        )
    assert (result.summary.n_success, result.summary.verdict) == (4, "MEASURED")
    assert {path for _, path, _ in server.seen} == {"/v1/models/vit:predict"}


def test_a_new_family(follow, scenes, tmp_path):
    text = TOWER | {"vocab_size": 48, "max_position_embeddings": 16}
    model = transformers.ChineseCLIPModel(transformers.ChineseCLIPConfig(text_config=text, vision_config=VISION))
    processor = transformers.ChineseCLIPProcessor(
        transformers.ChineseCLIPImageProcessorPil(**SQUASH, crop_size=SIDE), tokenizer("<s> $A </s>")
    )
    save(tmp_path / "model", model, processor)
    settings = api.Settings(model=tmp_path / "model", data=scenes, classes=["cat", "dog"], precision="fp32")
    with pytest.raises(api.InputError, match="supported types"):
        api.check(settings)
    follow("A model family", families, families.FAMILIES)
    assert {check.name: check.outcome for check in api.check(settings)} == dict.fromkeys(
        ["repeatability", "image-dependence", "agreement", "gradient"], "passed"
    )
