import pytest

from audit.config.settings import ModelSettings, Settings
from audit.errors import InputError


def test_options_override_the_file_and_its_paths_are_relative_to_it(tmp_path):
    config = tmp_path / "audit.toml"
    config.write_bytes('\ufeffmodel = "vit-b16"\r\narea = 0.1\r\nseed = 3\r\ndata = "frames"\r\n'.encode())
    settings = Settings.load(config, area=0.2, seed=None)
    assert (settings.model, settings.area, settings.seed, settings.data) == ("vit-b16", 0.2, 3, tmp_path / "frames")
    assert ModelSettings.load(config).model == "vit-b16"


@pytest.mark.parametrize(("text", "cause"), [("aera = 0.1", "unknown key: aera"), ("area = 0,1", "not TOML")])
def test_a_wrong_file_is_refused(tmp_path, text, cause):
    (tmp_path / "audit.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        Settings.load(tmp_path / "audit.toml", model="smolvlm")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": None}, "--model is required"),
        ({"area": 0}, "area should be greater than 0"),
        ({"area": 5}, "area should be less than or equal to 1"),
        ({"area": float("nan")}, "area should be a finite"),
        ({"limit": 0}, "limit should be"),
        ({"task": "detect"}, "'cls', 'caption' or 'vqa'"),
        ({"target": "?!"}, "must have a word"),
        ({"max_asr": 0.1}, "explicit --target"),
        ({"max_asr": 10, "target": "cat"}, "less than 1"),
        ({"endpoint": "localhost:8001"}, "starts with grpc://"),
        ({"served_model": "x"}, "needs an --endpoint"),
        ({"templates": ["a photo"]}, "where the class name goes"),
    ],
)
def test_a_wrong_setting_is_named(options, cause):
    with pytest.raises(InputError, match=cause):
        Settings.load(**{"model": "smolvlm"} | options)


@pytest.mark.parametrize(("given", "kept"), [("2", 2), (2, 2), ("v1.2", "v1.2"), ("007", "007"), ("1.10", "1.10")])
def test_a_version_is_a_number_or_a_name(given, kept):
    assert Settings.load(model="m", endpoint="http://localhost", served_version=given).served_version == kept
    with pytest.raises(InputError, match="a name in quotes"):
        Settings.load(model="m", endpoint="http://localhost", served_version=1.10)


def test_a_password_in_the_endpoint_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="AUDIT_TOKEN") as caught:
        Settings.load(model="smolvlm", endpoint="https://me:hunter2@localhost")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("table", ["decoding", "label_map", "tensors", "tensors.constants", "loss", "decoding.extra"])
@pytest.mark.parametrize("line", ["max_asr = 0.1", "max-asr = 0.1", "min_valid = 0.9"])
def test_a_setting_below_a_table_line_is_refused_by_name(tmp_path, table, line):
    (tmp_path / "audit.toml").write_text(f"model = 'smolvlm'\n[{table}]\n{line}")
    with pytest.raises(InputError, match=rf"{line.split()[0]} stands below \[{table}\]"):
        Settings.load(tmp_path / "audit.toml")


def test_an_export_does_not_lose_a_setting_in_a_table_that_it_passes_over(tmp_path):
    (tmp_path / "audit.toml").write_text("model = 'vit-b16'\n[label_map]\ncar = 'cab'\nadapter = 'lora'")
    with pytest.raises(InputError, match="adapter stands below"):
        ModelSettings.load(tmp_path / "audit.toml")


def test_a_tables_own_keys_may_have_the_names_of_settings(tmp_path):
    where = "model = 'smolvlm'\nprotocol = 'openai'\nendpoint = 'http://localhost'"
    (tmp_path / "audit.toml").write_text(f"{where}\n[decoding]\nseed = 1\n[label_map]\ntarget = 'tank'")
    settings = Settings.load(tmp_path / "audit.toml")
    assert (settings.decoding, settings.label_map) == ({"seed": 1}, {"target": ["tank"]})


@pytest.mark.parametrize("name", ["area", "max_asr", "max_rise", "min_valid", "consistency"])
def test_a_share_may_be_a_percentage(name):
    def load(value):
        return getattr(Settings.load(model="smolvlm", target="cat", **{name: value}), name)

    assert [load(value) for value in ("5%", " 0.7 %", "0.05")] == [0.05, 0.007, 0.05]
    for wrong in ("five", "5%%", True, "nan%", "500%"):
        with pytest.raises(InputError, match=name):
            load(wrong)


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("/v1", "/v1"),
        ("/serving/llava-7b/v1/", "/serving/llava-7b/v1/"),
        ("/s3cr3t-t0ken/v1", "/***/v1"),
        ("/t/9f8e7d6c-1a2b-4c3d-8e9f-0a1b2c3d4e5f", "/t/***"),
        ("/token/plain/v1", "/***/***/v1"),
        ("/bot123:AAHdqTcv", "/***"),
    ],
)
def test_a_path_is_stored_without_what_could_be_a_secret(path, shown):
    assert Settings.load(model="m", endpoint=f"https://host{path}").without_secrets().endpoint == f"https://host{shown}"
