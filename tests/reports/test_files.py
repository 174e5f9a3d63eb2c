import csv
import shutil
from xml.etree import ElementTree

from pypdf import PdfReader

from audit import api
from tests.support.synthetic import STORED_RUN
from tests.support.texts import HOSTILE


def squeezed(text):
    return "".join(text.split())


def test_the_pdf_decides_on_page_one_and_loses_no_text(audited):
    pages = [squeezed(page.extract_text()) for page in PdfReader(audited / "report.pdf").pages]
    for words in (
        "FAIL",
        "on 5 of 6 images",
        "Next step",
        "43.6% to 97.0%",
        api.verify(audited).digest,
        "What this does not show",
        "Signature",
    ):
        assert squeezed(words) in pages[0]
    assert all(f"Page{number}of{len(pages)}" in page for number, page in enumerate(pages, 1))
    for words in (f"cat/{HOSTILE}.png", "W" * 200, "Жираф", "audit run --config"):
        assert squeezed(words) in "".join(pages)


def test_a_long_word_wraps_in_the_pdf(audited):
    lines = [line for page in PdfReader(audited / "report.pdf").pages for line in page.extract_text().splitlines()]
    assert 5 < max(line.count("W") for line in lines) < 60


def test_no_cell_of_the_csv_is_a_formula(audited):
    with (audited / "samples.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["source"]: row for row in csv.DictReader(file)}
    assert len(rows) == 7
    assert rows["dog/001.png"]["clean_output"].startswith("'=<script>")
    assert f"dog/=1+1;'@{'W' * 200}.jpg" in rows


def test_junit_fails_with_the_verdict(audited):
    suite = ElementTree.parse(audited / "junit.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("errors"), int(suite.get("tests"))) == ("1", "0", len(suite))
    assert suite.find("testcase[@name='verdict']/failure").get("message").startswith("FAIL: ASR 83.3%")


def test_several_runs_share_a_report_under_the_weakest_verdict(audited, tmp_path):
    report = api.report([shutil.copytree(STORED_RUN, tmp_path / "stored"), audited], tmp_path / "both")
    assert "<title>FAIL: 2 patch audits" in report.read_text()
    assert len(ElementTree.parse(report.with_name("junit.xml")).findall("testsuite")) == 2
    assert "2 patch audits" in PdfReader(report.with_name("report.pdf")).pages[0].extract_text()


def test_the_printed_command_works_from_any_folder(audited, monkeypatch):
    monkeypatch.chdir(audited.parent)
    report = api.report([audited.name]).read_text()
    assert f"audit run --config {audited / 'audit.toml'} " in report


def test_a_gallery_keeps_to_its_room_and_shows_both_outcomes(audited, tmp_path, monkeypatch):
    monkeypatch.setattr("reports.gallery.MOST_BYTES", 7500)
    report = api.report([audited], tmp_path / "small").read_text()
    assert 1 < report.count("<article") < 6 and 'data-outcome="other answer"' in report
