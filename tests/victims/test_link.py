import ssl
import subprocess
import time
from email.utils import formatdate

import numpy as np
import pytest
import trustme

from audit import api
from audit.errors import InputError, VictimDown, VictimError
from audit.tasks.base import Query
from audit.twins.factory import meta_twin
from audit.twins.loading.checkpoint import locate
from audit.victims.transport import link
from tests.support.contexts import served
from tests.support.gateway import gateway

pytestmark = pytest.mark.slow

IMAGES = np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), dtype=np.uint8)


@pytest.fixture
def twin(tiny):
    return meta_twin(locate(str(tiny("vit").folder)))


@pytest.fixture
def proxy(vit_server):
    with gateway(vit_server.http_port) as server:
        yield server


@pytest.fixture
def pauses(monkeypatch):
    """What the retries would have slept."""
    slept, retrying = [], link.tenacity.Retrying
    monkeypatch.setattr(link.tenacity, "Retrying", lambda **options: retrying(sleep=slept.append, **options))
    return slept


@pytest.fixture
def victim(proxy, twin):
    with served(proxy.url, "vit", twin, timeout=1) as victim:
        proxy.seen.clear()
        yield victim


def test_passing_faults_are_retried_with_back_off_and_retry_after(proxy, victim, pauses):
    later = formatdate(time.time() + 60, usegmt=True)
    faults = [(503, {}), (502, {}), (429, {"Retry-After": "7"}), (503, {"Retry-After": later})]
    proxy.intercept = lambda request: faults and request.answer(faults[0][0], b"", faults.pop(0)[1])
    assert len(victim.ask(IMAGES, Query())) == 9
    assert pauses == pytest.approx([0.5, 1, 7, 57], rel=0.06)


@pytest.mark.parametrize(
    ("status", "headers", "tries", "kind"),
    [
        (503, {}, 7, VictimDown),
        (429, {"Retry-After": "86400"}, 1, VictimDown),
        (400, {}, 1, VictimError),
        (401, {}, 1, link.Unauthenticated),
        (500, {}, 1, link.NotOffered),
        (200, {}, 1, VictimError),
        (307, {"Location": "/elsewhere"}, 1, VictimError),
    ],
)
def test_retries_are_bounded_and_only_for_faults_that_may_pass(proxy, victim, pauses, status, headers, tries, kind):
    proxy.intercept = lambda request: request.answer(status, b"<html>", headers)
    with pytest.raises(VictimError) as caught:
        victim.ask(IMAGES, Query())
    assert (len(proxy.seen), caught.type) == (tries, kind)


def test_a_reply_that_drips_meets_the_deadline(proxy, victim, pauses):
    def drip(request):
        request.answer(200, b"", {"content-length": 1000})
        while True:
            request.wfile.write(b" ")
            time.sleep(0.1)

    proxy.intercept = drip
    with pytest.raises(VictimDown, match="no reply within 1 s"):
        victim.ask(IMAGES, Query())
    assert len(proxy.seen) == 2


def test_a_message_size_limit_halves_the_batch(proxy, victim):
    whole = victim.ask(IMAGES, Query())
    proxy.intercept = lambda request: len(request.body) > 3.5 * IMAGES[0].size and request.answer(413)
    np.testing.assert_allclose(victim.ask(IMAGES, Query()), whole, atol=1e-5)


def test_another_version_may_not_answer(proxy, victim):
    reply = b'{"model_version": "2", "outputs": [{"name": "logits", "datatype": "FP32", "shape": [1], "data": [0]}]}'
    proxy.intercept = lambda request: request.answer(200, reply)
    with pytest.raises(VictimError, match="version 1 was asked"):
        victim.ask(IMAGES[:1], Query())
    assert proxy.seen[0][1] == "/v2/models/vit/versions/1/infer"


def test_requests_keep_to_the_rate_limit(proxy, twin):
    started = time.monotonic()
    with served(proxy.url, "vit", twin, requests_per_second=10) as victim:
        victim.ask(IMAGES, Query())
    assert proxy.seen[2][0] - started >= 0.2


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_proxy_in_the_environment_is_not_used(vit_server, proxy, monkeypatch, protocol):
    for name in ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with served(getattr(vit_server, f"{protocol}_url"), "vit") as victim:
        assert (victim.identity.version, proxy.seen) == ("1", [])


def test_a_token_is_not_sent_across_a_network_in_the_clear(monkeypatch):
    monkeypatch.setenv("AUDIT_TOKEN", "a-secret")
    with pytest.raises(InputError, match="unencrypted"):
        link.Link(api.Settings(model="vit", endpoint="http://triton.invalid"))
    trusted = link.Link(api.Settings(model="vit", endpoint="http://triton.invalid", trusted_network=True))
    assert trusted.credentials.headers == {"authorization": "Bearer a-secret"}


@pytest.mark.parametrize("protocol", ["grpcs", "https"])
def test_mutual_tls_verifies_both_ends(tiny, twin, tmp_path, monkeypatch, pauses, protocol):
    authority, files = trustme.CA(), {name: tmp_path / name for name in ("ca", "other", "server", "client")}
    authority.cert_pem.write_to_path(files["ca"])
    trustme.CA().cert_pem.write_to_path(files["other"])
    for name, subject in (("server", "127.0.0.1"), ("client", "auditor.invalid")):
        authority.issue_cert(subject).private_key_and_cert_chain_pem.write_to_path(files[name])
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=files["ca"])
    tls.load_cert_chain(files["server"])
    tls.verify_mode = ssl.CERT_REQUIRED
    flags = {
        "use-ssl-mutual": "1",
        "server-cert": files["server"],
        "server-key": files["server"],
        "root-cert": files["ca"],
    }
    start = subprocess.Popen

    def with_tls(command, **options):
        extra = [f"--grpc-{name}={value}" for name, value in flags.items()] * ("--allow-metrics=false" in command)
        return start([*command, *extra], **options)

    monkeypatch.setattr(subprocess, "Popen", with_tls)
    with api.serve(tiny("vit").settings) as server, gateway(server.http_port, tls) as proxy:
        url = proxy.url if protocol == "https" else server.grpc_url.replace("grpc", "grpcs")
        for trusted, shown in [("other", files["client"]), ("ca", ""), ("ca", files["client"])]:
            monkeypatch.setenv("AUDIT_CA_CERT", str(files[trusted]))
            monkeypatch.setenv("AUDIT_CLIENT_CERT", str(shown))
            if trusted != "ca" or not shown:
                with pytest.raises(InputError, match="Cannot reach"):
                    served(url, "vit")
        with served(url, "vit", twin) as victim:
            assert len(victim.ask(IMAGES, Query())) == 9
