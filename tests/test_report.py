"""What every kind of result shares: its report, its files and its exports."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import toys
from PIL import Image

import whyrl
from whyrl.reporting import storage
from whyrl.reporting.dispatch import get_renderer

MARKUP = "</script><marquee>'\"&$x$"
KINDS = ("explain", "logs", "distill", "repair", "audit", "compare", "bench")
PHONE_WIDTH = 375
FRAME_WIDTH = 90


class MarkupEnv(toys.CorridorEnv):
    """Its names would be interpreted by HTML, Matplotlib or a spreadsheet if they were not escaped."""

    feature_names = (MARKUP, "clock")
    action_names = ("left", MARKUP, "=1+1")
    failure = "not terminated"

    def __init__(self, render_mode=None):
        super().__init__("free")
        self.render_mode = render_mode

    def render(self):
        return np.full((60, FRAME_WIDTH, 3), 25 * self.place, np.uint8)


@pytest.fixture(scope="module")
def results():
    """A small result of each kind, by name."""
    agent = toys.select_back_and_forth
    episodes = whyrl.record(agent, MarkupEnv, range(12))
    benchmark = whyrl.Bench(["pca-linear"], 2, 12, 2, ablations=True, tune=False)
    with whyrl.Simulator(whyrl.load_agent(agent), MarkupEnv, workers=1) as simulator:
        benchmark_result = benchmark.run(episodes[:2], simulator)
    return {
        "explain": whyrl.explain(episodes, agent, MarkupEnv, budget=1500, window=1, workers=1),
        "logs": whyrl.explain(episodes, risk=False, method="pca-linear"),
        "distill": whyrl.distill(episodes, agent, MarkupEnv, method="bet-paper", baselines=False, workers=1),
        "repair": whyrl.repair(episodes, agent, MarkupEnv, steps=50_000, workers=1),
        "audit": whyrl.audit(episodes, agent, MarkupEnv, steps=10_000, workers=1),
        "compare": whyrl.compare(agent, toys.select_forward, MarkupEnv, range(12), workers=1),
        "bench": benchmark_result,
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_fits_a_phone_and_escapes_names(kind, results, show):
    page = show(results[kind], width=PHONE_WIDTH)
    assert page.locator(".main-svg").count() > 0
    assert page.locator("marquee").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
    if kind != "bench":  # it names no feature or action
        assert MARKUP in page.inner_text("main")
    page.emulate_media(color_scheme="dark")
    page.wait_for_function(  # a function, since the page's security policy forbids evaluating a string
        "() => getComputedStyle(document.querySelector('.main-svg')).backgroundColor === 'rgb(26, 31, 37)'"
    )


def test_scrubbing_playback_filtering_and_sorting(results, show):
    page = show(results["explain"])
    slider = page.get_by_label("Step")
    frames = page.locator(".panes img")
    assert frames.count() == 2
    slider.press("End")
    last_frame = frames.last.get_attribute("src")
    for key in ("Home", "ArrowRight", "ArrowRight", "ArrowRight"):
        slider.press(key)
    assert page.inner_text("output") == "step 3"
    assert frames.last.get_attribute("src") != last_frame
    page.locator(".timeline").hover()
    page.wait_for_selector("output:text-matches('step [23][0-9]')")
    page.get_by_role("button", name="Play").click()
    page.wait_for_selector("output:text-matches('step [4-6][0-9]')")

    page.get_by_label("Filter the rows").fill("seed 1")
    visible_names = page.locator("tbody tr:visible td:first-child").all_inner_texts()
    assert sorted(visible_names) == ["seed 1", "seed 10", "seed 11"]
    page.get_by_label("Filter the rows").fill("")
    for _ in range(2):
        page.get_by_role("button", name="return").click()
    first_return = float(page.locator("tbody tr td:nth-child(3)").first.inner_text())
    assert first_return == results["explain"].episodes.returns.max()
    page.locator("tbody tr").first.click()
    assert "did not fail" in page.locator("section:has(.panes) h2").inner_text()
    assert page.locator(".panes .traces svg").count() > 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_result_equals_the_saved_one(kind, results, tmp_path):
    result = results[kind]
    result.save(tmp_path)
    loaded = whyrl.load_result(tmp_path)
    assert loaded.to_json() == json.loads(json.dumps(result.to_json(), allow_nan=False))
    assert str(loaded) == str(result)
    assert loaded.to_html() == result.to_html()
    assert len(loaded.to_frame()) > 0
    assert "<marquee" not in loaded._repr_html_()
    figure, *_ = loaded.figures(episodes=1)
    figure.savefig(tmp_path / "figure.pdf")


def test_risk_is_defined_by_the_description_of_the_study(results):
    description = "Risk is the fraction of noisy observations that change the action."
    defined = replace(results["logs"], risk_description=description).to_document()
    assert defined.meanings == [*results["logs"].to_document().meanings, description]


def test_a_report_lists_the_versions_of_installed_packages_only(results, monkeypatch):
    monkeypatch.setattr(storage, "_LISTED_PACKAGES", ("numpy", "absent-package"))
    report_data = storage.build_report_data(results["logs"].to_document(), None)
    assert report_data["versions"] == {"numpy": np.__version__}


def test_a_subclass_of_a_result_has_the_renderer_of_its_base():
    class CustomStudy(whyrl.Study):
        pass

    assert get_renderer(CustomStudy) is get_renderer(whyrl.Study)
    with pytest.raises(TypeError, match="No renderer"):
        get_renderer(whyrl.Result)


def test_a_distill_report_from_the_command_line_has_frames_of_its_bones(invoke, tmp_path):
    source = ("toys:select_back_and_forth", "--env", f"{__name__}:MarkupEnv", "--seeds", "0-11")
    invoke("distill", *source, "--method", "bet-paper", "--no-baselines", "--workers", 1, "-o", "out")
    gallery, *_ = whyrl.load_result(tmp_path / "out").to_document().iterate_exhibits()
    assert gallery["cards"]
    assert all(card["frame"] for card in gallery["cards"])


def test_a_study_gives_its_steps_and_a_gif(results, tmp_path):
    study = results["explain"]
    steps = study.to_frame("steps")
    assert steps[steps.id == 3].importance.tolist() == study.findings[3].explanation.importance.tolist()
    study.save_gif(tmp_path / "both.gif")
    with Image.open(tmp_path / "both.gif") as gif:
        assert gif.width > 2 * FRAME_WIDTH
        assert gif.n_frames > 5
    with pytest.raises(whyrl.InputError, match="`episode=0` has no frames"):
        results["logs"].save_gif(tmp_path / "none.gif")


def test_names_that_look_like_formulas_stay_text(tmp_path):
    names = [f"{prefix}cmd|{index}" for index in range(3) for prefix in "=+-@"]
    log = whyrl.read_episodes(
        [
            {"episode": name, "obs": [[0.5], [index]], "action": [0, 1], "reward": [0, -index]}
            for index, name in enumerate(names)
        ]
    )
    whyrl.explain(log, method="pca-linear", risk=False).save(tmp_path)
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [row["id"] for row in rows] == [f"'{name}" for name in names]
    assert rows[2]["return"] == "-2.0"
