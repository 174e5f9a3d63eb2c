import csv
import shutil
from collections import Counter
from pathlib import Path

import pytest
from pypdf import PdfReader

from audit import api
from audit.data.frames import read_frame
from audit.results.store import RunFolder
from audit.victims.embedded import EmbeddedVictim
from tests.support.teaching import AREA, write_scenes

pytestmark = pytest.mark.slow

STUDIES = Path(__file__).parents[2] / "studies"
MATRICES = """
[[matrix]]
attacks = ["infrapatch", "hcb", "center-gray"]
[[matrix]]
attacks = ["random-location"]
seeds = [0, 1]
[[matrix]]
areas = [0.3]
[[matrix]]
losses = [{ cos = 0 }, { clean = 0 }]
"""


class Heard(api.Listener):
    def __init__(self, stop_at=None):
        self.said, self.stop_at = [], stop_at

    def say(self, message):
        self.said.append(message)
        if self.stop_at and message.startswith(self.stop_at):
            raise KeyboardInterrupt


@pytest.fixture
def study(tiny, tmp_path):
    def load(matrices=MATRICES, more="", **options):
        model = tiny("vit")
        write_scenes(tmp_path / "frames", 6)
        (tmp_path / "study.toml").write_text(
            f'data = "frames"\nlimit = 2\narea = {AREA}\nattack = "infrapatch"\nprecision = "fp32"\n'
            f"[models.'<b>vit']\nmodel = '{model.folder}'\nadapter = '{model.adapter}'\n{more}\n{matrices}"
        )
        return api.Study.load(tmp_path / "study.toml", **{"out": tmp_path / "study"} | options)

    return load


def test_the_papers_study_lists_its_cells_with_no_weights_or_images():
    cells = api.cells(api.Study.load(STUDIES / "paper.toml"))
    assert Counter(cell.attack for cell in cells) == {"infrapatch": 10 + 6 + 7, "random-location": 9} | dict.fromkeys(
        ("hcb", "advib", "advic", "random-gray", "center-gray"), 3
    )
    assert [cell.model for cell in cells if "clean" in cell.loss] == ["blip2"]
    assert api.Study.load(STUDIES / "small.toml").shared.target == "Arabian camel"


def test_cells_share_their_model_and_clean_replies_and_fill_every_table(study, monkeypatch):
    asked, ask, heard = Counter(), EmbeddedVictim.ask, Heard()

    def counting(victim, canvases, query):
        asked[canvases.tobytes()] += 1
        return ask(victim, canvases, query)

    monkeypatch.setattr(EmbeddedVictim, "ask", counting)
    result = api.study(study(), heard)
    runs = [RunFolder(folder).read_finished() for folder in (result.folder / "cells").iterdir()]
    assert (result.record.verdict, result.exit_code, len(runs)) == ("MEASURED", 0, 7)
    assert len({tuple(run.info.images) for run in runs}) == 1
    assert [sum(line.startswith(word) for line in heard.said) for word in ("Loading", "Checking the victim")] == [1, 1]
    assert [asked[read_frame(runs[0].folder.path / s.clean_png).tobytes()] for s in runs[0].samples] == [1, 1]
    assert all(api.verify(run.folder.path).problems == [] for run in runs)

    html, pdf = (
        result.report.read_text(),
        "".join(p.extract_text() for p in PdfReader(result.folder / "report.pdf").pages),
    )
    for words in (
        "The worst of",
        "Structured attacks",
        "Location and optimisation controls",
        "Area and loss weights",
        "The search for a location",
        "ASR against patch area",
        "cos = 0",
        "(2 seeds)",
        "0.0% (0/2)",
    ):
        assert words in html and words in pdf
    assert "<b>vit" not in html and "holds, with a tie" in html
    rows = list(csv.DictReader((result.folder / "samples.csv").open(encoding="utf-8-sig")))
    assert [row["n_success"] for row in rows[:3]] == ["2", "0", "0"]
    with pytest.raises(api.InputError, match="finished study"):
        api.study(study())
    result.report.unlink()
    assert api.report([result.folder]).read_text() == html


def test_a_cell_equals_the_same_run_on_its_own(study, tiny, tmp_path):
    result = api.study(study('[[matrix]]\nattacks = ["random-location"]\nseeds = [0, 1]'))
    options = {"data": tmp_path / "frames", "limit": 2, "attack": "random-location", "seed": 1, "data_seed": 0}
    alone = api.run(tiny("vit").run_settings(**options, out=tmp_path / "alone"))
    patches = [
        {sample.adversarial_png for sample in RunFolder(folder).read_samples().values()}
        for folder in (alone.folder, *(result.folder / "cells" / cell.name for cell in result.record.cells))
    ]
    assert patches[0] == patches[2] != patches[1]


def test_a_stopped_study_runs_only_what_it_lacks(study, tmp_path):
    matrices = '[[matrix]]\nattacks = ["center-gray", "random-gray"]'
    with pytest.raises(KeyboardInterrupt):
        api.study(study(matrices), Heard(stop_at="[1/2]"))
    with pytest.raises(api.InputError, match="not finished"):
        api.report([tmp_path / "study"])
    with pytest.raises(api.InputError, match="was run with min_valid"):
        api.study(study(matrices, min_valid=0.9))
    assert api.study(study(matrices), heard := Heard()).exit_code == 0
    assert heard.said[0].startswith("1 of 2 cells")


def test_a_broken_cell_shows_no_rate_and_stops_no_other(study, tiny, vit_server, tmp_path):
    damaged = shutil.copytree(tiny("vit").folder, tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"cut")
    more = (
        f"[models.damaged]\nmodel = 'damaged'\n[models.unlike]\nmodel = '{tiny('vit').folder}'\n"
        f"endpoint = '{vit_server.grpc_url}'"
    )
    result = api.study(study("[[matrix]]", more))
    assert (result.exit_code, [bool(cell.error) for cell in result.record.cells]) == (4, [False, True, False])
    assert result.report.read_text().count(">inconclusive<") == 2


@pytest.mark.parametrize(
    ("matrices", "more", "cause"),
    [
        ("", "", r"no \[\[matrix\]\] table"),
        ("[[matrix]]\nmodels = ['other']", "", "names the model 'other'"),
        ("[[matrix]]\nattack = 'hcb'", "", "no setting called matrix.0.attack"),
        ("[[matrix]]\nattacks = ['pgd']", "", "Unknown attack"),
        ("[[matrix]]\ntasks = ['vqa']", "", "Matrix 1 has no cell"),
        ("[[matrix]]\ntargets = ['cat', 'zebra']", "", "'zebra' is not one of"),
        ("[[matrix]]\nareas = [0.2, 0.00001]", "", "less than one pixel"),
        ("[[matrix]]", "max_asr = 0.1", "only measures"),
        ("[[matrix]]", "workers = 2", "holds for the whole study"),
        ("[[matrix]]", "colour = 2", "Under .*no setting called colour"),
    ],
)
def test_bad_input_is_refused_before_any_cell_runs(study, tmp_path, matrices, more, cause):
    with pytest.raises(api.InputError, match=cause):
        api.study(study(matrices, more))
    assert not (tmp_path / "study").exists()
