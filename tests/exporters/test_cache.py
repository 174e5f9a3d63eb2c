import os
import subprocess
import sys
import time

import pytest

from audit import api
from exporters.cache import code_digest, evict

DAY = 24 * 3600


def export_of(folder, name, days_unused):
    (folder / name).mkdir(parents=True)
    (folder / name / "weights").write_bytes(bytes(100))
    os.utime(folder / name, (time.time() - days_unused * DAY,) * 2)


def test_only_a_change_of_the_code_voids_an_export():
    code = b"SIDE = 3\ndef f(x):\n    return x + 1\n"
    reworded = b'"""A module."""\nSIDE = 3\n"""Pixels."""\n\ndef f(x):  # why\n    """Adds."""\n    return (x +  1)\n'
    assert code_digest(code) == code_digest(reworded) != code_digest(code.replace(b"1", b"2"))


@pytest.mark.parametrize(("limit", "kept"), [(400, "abcd"), (300, "abc"), (200, "ab"), (0, "ab")])
def test_the_least_recently_used_go_but_none_of_today(tmp_path, limit, kept):
    for name, days in zip("abcd", (0, 0.5, 2, 9), strict=True):
        export_of(tmp_path, name, days)
    evict(tmp_path, limit)
    assert "".join(sorted(path.name for path in tmp_path.iterdir())) == kept


def test_a_new_export_evicts_and_a_used_one_stays(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIT_CACHE", str(tmp_path))
    monkeypatch.setenv("AUDIT_CACHE_GB", "lots")
    with pytest.raises(api.InputError, match="AUDIT_CACHE_GB must be a number"):
        api.export(tiny("resnet").settings)
    monkeypatch.setenv("AUDIT_CACHE_GB", "0")
    export_of(tmp_path / "exports", "old", 2)
    root = api.export(tiny("resnet").settings).root
    assert [path for path in root.parent.iterdir() if path.is_dir()] == [root]
    os.utime(root, (0, 0))
    api.export(tiny("resnet").settings)
    evict(root.parent, 0)
    assert root.exists()


def test_a_cached_export_is_found_without_torch(tiny, tmp_path):
    settings = tiny("vit").settings
    made = api.export(settings)
    script = (
        "import sys; from audit import api;"
        " found = api.export(api.ModelSettings(model=sys.argv[1], adapter=sys.argv[2]));"
        " print(found.root, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, settings.model, settings.adapter]
    assert subprocess.check_output(command, text=True).strip() == f"{made.root} False"
