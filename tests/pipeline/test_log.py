"""Logging, and how often an audit does what it needs to do only once."""

import logging

import pytest

from audit import api
from audit.results import store
from tests.support.gateway import gateway
from tests.support.listeners import After, interrupt

TOKEN, IN_PATH = "t0ken-of-the-env", "Xy7QpL2mZr9KwB4nTd"


@pytest.fixture
def settings(tiny, scenes, tmp_path):
    return tiny("vit").run_settings(data=scenes, out=tmp_path / "run")


def test_the_log_has_every_start_and_leaves_the_programs_levels_alone(settings, capsys):
    heard = logging.StreamHandler()
    logging.getLogger().addHandler(heard)
    try:
        with pytest.raises(KeyboardInterrupt):
            api.run(settings, After(1, interrupt))
        capsys.readouterr()
        api.run(settings)
    finally:
        logging.getLogger().removeHandler(heard)
    assert "audit." not in (shown := capsys.readouterr().err) and "success" not in shown
    log = (settings.out / "audit.log").read_text()
    for words in (
        "Loading",
        "Stopped: KeyboardInterrupt",
        "003.png: success",
        "The transfer check: passed",
        "MEASURED",
    ):
        assert words in log
    with pytest.raises(api.InputError, match="finished run"):
        api.run(settings)
    assert (settings.out / "audit.log").read_text() == log


def test_a_run_folder_is_not_parsed_or_hashed_over_and_over(settings, monkeypatch):
    parsed, hashed, read_info, file_digest = [], [], store.RunFolder.read_info, store.file_digest
    monkeypatch.setattr(store.RunFolder, "read_info", lambda self: parsed.append(self) or read_info(self))
    api.run(settings.model_copy(update={"limit": 2}))
    api.run(settings)
    # Once for the images that it has drawn, and once under its lock.
    assert len(parsed) == 2
    monkeypatch.setattr(store, "file_digest", lambda path: hashed.append(path) or file_digest(path))
    monkeypatch.delattr(store, "image_path")
    assert api.verify(settings.out).problems == []
    assert len(hashed) == len(set(hashed)) > 8


@pytest.mark.slow
def test_no_secret_is_logged_and_the_endpoint_is_connected_once(tiny, scenes, vit_server, tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIT_TOKEN", TOKEN)
    (scenes / "000.png").rename(scenes / f"{TOKEN}\nforged.png")
    with gateway(vit_server.http_port) as proxy:

        def echo_once(request):
            if sum(path.endswith("/infer") for _, path, _ in proxy.seen) == 2:
                return request.answer(503, f"{request.path} {request.headers['authorization']}".encode())
            request.path = request.path.removeprefix(f"/{IN_PATH}")

        proxy.intercept = echo_once
        out = api.run(
            tiny("vit").run_settings(data=scenes, endpoint=f"{proxy.url}/{IN_PATH}", out=tmp_path / "run")
        ).folder
    log = (out / "audit.log").read_text()
    assert "again after" in log and r"***\nforged.png: success" in log
    assert TOKEN not in log and IN_PATH not in log
    assert sum(path.endswith("/v2") for _, path, _ in proxy.seen) == 1
