import socket

import numpy as np
import pytest

from audit import api
from audit.errors import InputError, VictimError
from audit.tasks.base import Query
from audit.twins.factory import meta_twin
from audit.twins.loading.checkpoint import locate
from model_repo.runtime import Runtime
from tests.support.contexts import expectation, served

pytestmark = pytest.mark.slow

IMAGES = np.random.default_rng(0).integers(0, 256, (11, 32, 32, 3), dtype=np.uint8)


@pytest.fixture(params=["grpc", "http"])
def protocol(request):
    return request.param


@pytest.fixture
def url(vit_server, protocol):
    return getattr(vit_server, f"{protocol}_url")


def test_triton_gives_the_embedded_victims_logits(tiny, url):
    exported = api.export(tiny("vit").settings)
    with served(url, "vit", meta_twin(locate(str(tiny("vit").folder)))) as victim:
        logits = np.stack(victim.ask(IMAGES, Query()))
        assert (victim.identity.version, victim.identity.weights) == ("1", exported.receipt.weights)
    np.testing.assert_allclose(logits, Runtime(exported.model_folder).infer({"image": IMAGES}, "logits"), atol=1e-5)
    assert logits.std(axis=0).min() > 0.01


def test_text_and_bad_requests_over_both_protocols(tiny):
    twin = meta_twin(locate(str(tiny("llava").folder)))
    with api.serve(tiny("llava").settings) as server:
        for url in (server.grpc_url, server.http_url):
            with served(url, "llava", twin, served_version=1) as victim:
                assert victim.ask(IMAGES[:2] // 4, Query("Describe the image", 5)) == ["a cat"] * 2
                with pytest.raises(VictimError, match="control token <image>"):
                    victim.ask(IMAGES[:1], Query("<image>", 5))
                with pytest.raises(InputError, match="also needs prompt"):
                    victim.prepare(expectation(twin, Query()))


@pytest.mark.parametrize(("model", "version"), [("other", None), ("vit", 2)])
def test_an_unknown_model_or_version_is_named(url, model, version):
    with pytest.raises(InputError, match="unknown model"):
        served(url, model, served_version=version)


@pytest.mark.parametrize("listening", [False, True])
def test_a_dead_or_mute_endpoint_is_an_input_error(protocol, listening):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listening:
            held.listen()
        with pytest.raises(InputError, match="Cannot reach the model 'vit'"):
            served(f"{protocol}://127.0.0.1:{held.getsockname()[1]}", "vit", timeout=0.3)
