"""One input channel, a single logit and sigmoid scores, from the files to the served tensors."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from audit import api
from audit.attacks.margins import margin_for
from audit.attacks.objectives import paper_objective
from audit.config.endpoint import TensorSettings
from audit.config.tables import LossWeights
from audit.errors import InputError, VictimError
from audit.tasks.base import Query
from audit.tasks.classification import SigmoidQuery, classification
from audit.twins.factory import load_twin, meta_twin
from audit.twins.loading.checkpoint import checkpoint_for, locate
from audit.victims.kserve.ports import ImageInput, ScoreOutput
from audit.victims.kserve.signature import Port
from tests.support.teaching import write_scenes
from tests.support.thermal_classifiers import gray_timm, gray_vit

FRAMES = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), dtype=np.uint8)
GRAY = np.stack([Image.fromarray(frame).convert("L") for frame in FRAMES])
MULTI = {"problem_type": "multi_label_classification"}


def test_one_channel_gives_transformers_logits(tmp_path):
    gray_vit(tmp_path, ["cat", "dog"])
    inputs = hf.AutoImageProcessor.from_pretrained(tmp_path)(list(GRAY[:, None]), return_tensors="pt")
    expected = hf.AutoModelForImageClassification.from_pretrained(tmp_path)(**inputs).logits.detach()
    twin = load_twin(locate(str(tmp_path)))
    np.testing.assert_allclose(twin.ask(FRAMES, Query()), expected, atol=1e-4)
    assert twin.tower()


@pytest.mark.parametrize("states_channels", [True, False])
def test_one_channel_gives_timms_logits(tmp_path, states_channels):
    model, path = gray_timm(tmp_path), tmp_path / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"model_args": {"in_chans": 1} if states_channels else {}}))
    mean, std = (np.mean(model.pretrained_cfg[name]) for name in ("mean", "std"))
    expected = model(torch.tensor((GRAY[:, None] / 255 - mean) / std).float()).detach()
    twin = load_twin(locate(str(tmp_path)))
    np.testing.assert_allclose(twin.ask(FRAMES, Query()), expected, atol=1e-4)
    assert meta_twin(twin.checkpoint).preprocessing == twin.preprocessing


@pytest.mark.parametrize(
    ("labels", "config", "settings", "expected"),
    [
        (["a", "b"], {}, {}, None),
        (["a"], {}, {}, 0.5),
        (["a", "b"], MULTI, {}, 0.5),
        (["a", "b"], MULTI, {"scores": "softmax"}, None),
        (["a", "b"], {}, {"threshold": "30%"}, 0.3),
        (["a"], {"problem_type": "regression"}, {"threshold": 0.6}, 0.6),
        (["a"], {"problem_type": "regression"}, {}, "is a regression"),
        (["a"], {}, {"scores": "softmax"}, "always 1"),
        (["a"], {}, {"head_labels": ["no", "yes"]}, "what a high score means"),
    ],
)
def test_how_scores_are_read(tmp_path, labels, config, settings, expected):
    checkpoint = checkpoint_for(api.ModelSettings(model=gray_vit(tmp_path, labels, **config), **settings))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            meta_twin(checkpoint)
    else:
        assert meta_twin(checkpoint).threshold == expected


def test_the_losses_aim_at_the_threshold_and_not_at_the_top_class(tmp_path):
    twin = load_twin(locate(str(gray_vit(tmp_path, ["cat", "dog"], **MULTI))))
    task, images = classification("dog", twin.labels, [], {}, 0.8), twin.to_images(FRAMES).requires_grad_()
    odds = twin.logits(images)[:, 1] - np.log(4)
    loss = paper_objective(twin, task, LossWeights(cos=0))(images, twin.ask(FRAMES, task.query)).loss
    for value, expected in ((loss, -odds.sigmoid().log()), (margin_for(twin, task, images[0])(images, ())[0], odds)):
        torch.testing.assert_close(value, expected)
        gradients = (torch.autograd.grad(each.sum(), images, retain_graph=True) for each in (value, expected))
        torch.testing.assert_close(*gradients)


def test_a_threshold_is_refused_where_it_would_do_nothing(tiny):
    with pytest.raises(InputError, match="threshold is for fixed-label"):
        checkpoint_for(api.ModelSettings(model=tiny("clip").folder, threshold=0.5))


@pytest.mark.parametrize("shape", [(-1, 1, 32, 32), (-1, 32, 32, 1), (-1, 32, 32)])
def test_a_served_input_may_have_one_channel(tmp_path, shape):
    preprocessing = meta_twin(locate(str(gray_vit(tmp_path, ["a"])))).preprocessing
    for datatype, expected in (("UINT8", GRAY), ("FP32", (GRAY / 255 - 0.4) / 0.3)):
        sent = ImageInput(Port("x", datatype, shape), TensorSettings(), preprocessing).tensor(FRAMES)
        np.testing.assert_allclose(sent, expected.reshape(2, *shape[1:]), atol=1e-5)


def served(classes=1, name="y", **settings):
    output = ScoreOutput(Port(name, "FP32", (-1, classes)), TensorSettings(**settings), "ab"[:classes], False)
    return lambda *values, query=SigmoidQuery: output.logits(np.array([values]), query())[0].tolist()


def test_served_sigmoid_scores_are_all_read_alike():
    assert served()(0.5) == served(kind="probabilities")(0.5) == [0]
    assert served(kind="logits")(1.0) == served(name="logits")(1.0) == [1]
    assert np.isfinite(served(2)(0.0, 1.0)).all()
    logits, unclear = served(), served()
    assert [logits(-3), logits(0.3)] == [[-3], [0.3]]
    unclear(0.3)
    with pytest.raises(VictimError, match="could be logits or probabilities"):
        unclear(-3)


def test_served_sigmoid_scores_are_not_taken_for_a_softmaxs_logits():
    read = served(2)
    with pytest.raises(VictimError, match="give --threshold"):
        for _ in range(4):
            read(0.9, 0.8, query=Query)


@pytest.mark.slow
@pytest.mark.parametrize(("labels", "config"), [(["cat"], {}), (["cat", "dog", "bus"], MULTI)])
def test_adapting_keeps_sigmoid_scores(tmp_path, labels, config):
    data, model = write_scenes(tmp_path / "data", 20, classes=True), gray_vit(tmp_path / "model", labels, **config)
    options = {"learning_rate": 0.01, "batch_size": 4, "epochs": 6, "precision": "fp32"}
    training = api.adapt(api.AdaptSettings(model=model, data=data, out=tmp_path / "lora", **options))
    assert (training.objective, training.after.right) == ("binary cross-entropy", training.after.total)
    assert training.before.right < training.after.right
    api.adapt(api.AdaptSettings(model=model, data=data, out=tmp_path / "head", new_head=True, **options))
    assert [meta_twin(locate(str(model), tmp_path / name)).threshold for name in ("lora", "head")] == [0.5, None]
