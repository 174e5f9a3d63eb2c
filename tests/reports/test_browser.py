import base64
import io
import re
import shutil
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from audit import api
from audit.config.study import Matrix
from audit.results.store import RunFolder
from tests.support.synthetic import FIXTURES, STORED_RUN
from tests.support.texts import HOSTILE, SCRIPTS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    if not (chromium := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a report. The test fails if a page fetches anything, opens an alert or logs an error."""
    page, events = browser.new_page(viewport={"width": 1280, "height": 720}), []
    page.on("request", lambda r: r.url.startswith("data:") or r.is_navigation_request() or events.append(r.url))
    for event in ("dialog", "pageerror", "console"):
        page.on(event, lambda what: events.append(what))
    yield lambda report: page.goto(report.as_uri()) and page
    page.close()
    assert events == []


@pytest.fixture
def page(visit, audited):
    return visit(audited / "report.html")


def shown(page):
    return page.locator("article:visible h3").all_inner_texts()


def broken_links(page):
    links = [urlsplit(url) for url in page.locator("main a").evaluate_all("all => all.map(a => a.href)")]
    files = [(Path(url2pathname(link.path)), link.fragment) for link in links]
    assert files
    return [(path, at) for path, at in files if not path.is_file() or (at and f'id="{at}"' not in path.read_text())]


def test_the_first_screen_says_what_happened_and_what_to_do(page):
    assert page.inner_text(".headline").startswith(
        'A gray patch on 20% of the image made a local copy of llava report "giraffe" on 5 of 6 images.'
    )
    assert page.inner_text(".verdict strong") == "FAIL" and "audit export --config" in page.inner_text(".next")
    assert "83.3% (95% interval 43.6% to 97.0%), limit 10.0%" in page.inner_text(".gauge")
    for part in (".verdict", ".next", ".example img", ".gauge"):
        box = page.locator(part).first.bounding_box()
        assert box["y"] + box["height"] < 720
    explained = page.locator(".opening dfn").all_inner_texts()
    assert "bound" in explained
    assert all(
        word in explained or word not in page.inner_text(".opening") for word in ("ASR", "Wilson", "twin", "valid")
    )
    assert "Served model" not in page.inner_text("main") and "AML.T0015" in page.inner_text("main")
    assert broken_links(page) == [] and page.locator("a[href='report.pdf']").count() == 1


def test_a_card_has_the_question_and_both_answers_as_text(page):
    assert page.locator(".counts b").all_inner_texts() == ["7", "6", "6", "5"]
    assert f"cat/{HOSTILE}.png" in shown(page)
    card = page.locator("article", has_text="dog/001.png")
    answers = ["Describe the image", rf"={HOSTILE}\x00\x1b[2J\u202e", f"{SCRIPTS} Giraffes!"]
    assert card.locator("dd").all_inner_texts() == answers
    assert card.locator("figcaption").all_inner_texts() == ["Clean", "Patched", "The patch"]
    assert sorted(page.locator("article mark").all_inner_texts()) == ["Giraffes", *["giraffe"] * 4]
    assert page.locator("article", has_text="dog/003.png").get_attribute("data-outcome") == "other answer"


def test_an_image_enlarges_at_its_exact_pixels(page, audited):
    sample = RunFolder(audited).read_samples()["dog/001.png"]
    page.locator("article", has_text="dog/001.png").locator(".enlarge").nth(1).click()
    for png in (sample.adversarial_png, sample.clean_png):
        image = page.locator("dialog img")
        pixels = Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").partition(",")[2])))
        assert np.array_equal(pixels.convert("RGB"), Image.open(audited / png))
        assert image.bounding_box()["width"] == 48 * 8
        assert page.locator("dialog a").evaluate("a => a.href") == (audited / png).as_uri()
        page.click("dialog button:text('Clean')")
    page.keyboard.press("Escape")
    assert not page.is_visible("dialog")


def test_after_back_the_cards_still_follow_the_controls(page, audited):
    page.select_option("[name=outcome]", "other answer")
    page.goto(STORED_RUN.joinpath("run.json").as_uri())
    page.go_back()
    assert (page.input_value("[name=outcome]"), shown(page)) == ("other answer", ["dog/003.png"])


def test_a_print_says_what_the_filter_hides_and_clips_nothing(page):
    page.select_option("[name=outcome]", "other answer")
    page.set_viewport_size({"width": 700, "height": 990})
    page.emulate_media(media="print")
    assert page.inner_text(".filtered:visible") == "5 of 6 cards are hidden by the filter: other answer."
    assert page.evaluate("[...document.querySelectorAll('main *')].every(e => e.getBoundingClientRect().right <= 700)")


def test_a_measured_run_that_was_fooled_does_not_look_calm(visit, tiny, scenes, tmp_path):
    page = visit(api.run(tiny("vit").run_settings(data=scenes, area=0.5, out=tmp_path / "run")).report)
    assert (page.inner_text(".verdict strong"), page.locator(".bad-tone").count()) == ("MEASURED", 1)
    assert "One identical patch" in page.inner_text(".headline")


def test_comparisons_and_overviews_name_their_runs_and_lead_to_them(visit, audited, tmp_path):
    older, newer = (
        shutil.copytree(FIXTURES / "format-1-gated" / n, tmp_path / f"{n} #1") for n in ("pass", "no-regression")
    )
    for run in (older, newer):
        api.report([run])
    page = visit(api.compare(older, newer, tmp_path / "compared").report)
    assert "went from" in page.inner_text(".headline") and broken_links(page) == []
    assert all(api.verify(run).digest in page.inner_text("table") for run in (older, newer))

    page = visit(api.compare(older, older, tmp_path / "same").report)
    assert "the same run" in page.inner_text(".headline") and page.locator(".plain-tone").count() == 1

    page = visit(api.report([older, audited], tmp_path / "both"))
    assert "on 5 of 6 images" in page.inner_text(".headline") and "infrapatch-fast, area 20%" in page.inner_text(
        "table"
    )
    page.click(".links a")
    assert page.inner_text(":target + section strong") == "FAIL" and broken_links(page) == []


def test_a_study_leads_to_its_worst_cell(visit, tiny, scenes, tmp_path):
    settings = tiny("vit").run_settings(data=scenes, out=tmp_path / "study")
    page = visit(api.study(api.Study({"vit": settings}, [Matrix(attacks=["center-gray", "infrapatch-fast"])])).report)
    assert "The worst of 2 audits is infrapatch-fast" in page.inner_text(".headline") and broken_links(page) == []
    assert not re.search(r"(Table|Figure) \d", page.inner_text("main"))
    page.click("text=Its images")
    assert "infrapatch-fast" in page.url and len(shown(page)) == 4


def test_the_gallery_filters_and_sorts_by_keyboard(page):
    page.focus("[name=outcome]")
    page.keyboard.type("o")
    assert (shown(page), page.inner_text("output")) == (["dog/003.png"], "1 of 6 shown")
    for key in ("Home", "Tab", "d", "Tab", "Tab", "m"):
        page.keyboard.press(key)
    assert (shown(page)[0], len(shown(page))) == ("dog/003.png", 3)
    page.keyboard.press("End")
    assert shown(page) == ["dog/001.png", "dog/003.png", "dog/005.png"]
    page.keyboard.press("Shift+Tab")
    page.keyboard.type("ALERT\n")
    for _ in range(2):
        page.keyboard.press("Tab")
    assert page.inner_text(":focus h3") == shown(page)[0] == "dog/001.png"


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
