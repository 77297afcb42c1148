"""The report of `explain`, used in Chromium."""

import importlib
import os
import re
import signal
from pathlib import Path

import cause_envs as envs
import numpy as np
import pytest
from cause_envs import EVENT_STEP, LENGTH

import whyrl
from whyrl.reporting.charts import pack_series


class RenderedGustEnv(envs.RecoverableGustEnv):
    """Strong gusts end in a crash, and weaker ones at the time limit."""

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def step(self, action):
        observation, reward, done, _, info = super().step(action)
        has_crashed = done and not self.is_safe and self.signal > 0.85
        is_truncated = done and not self.is_safe and not has_crashed
        return observation, reward, done and not is_truncated, is_truncated, info | {"crashed": has_crashed}

    def render(self):
        return np.full((60, 90, 3), 6 * self.step_index, np.uint8)


def explain_seeds(env, seeds):
    return whyrl.explain(whyrl.record(envs.select_coast, env, seeds), envs.select_coast, env, workers=1)


@pytest.fixture(scope="module")
def study():
    return explain_seeds(RenderedGustEnv, range(24))


def get_shown_step(page):
    return int(page.inner_text("output").removeprefix("step "))


def test_the_page_opens_on_the_headline_with_the_curve_and_both_endings(study, show):
    page = show(study)
    assert f"at step {get_shown_step(page)}:" in page.inner_text("h1")
    assert get_shown_step(page) == EVENT_STEP + 1
    curve_box = page.locator(".probability").bounding_box()
    panes_box = page.locator(".panes").bounding_box()
    assert curve_box["y"] < panes_box["y"] < 700
    recorded, counterfactual = page.locator(".outcome").all_inner_texts()
    assert re.match("Failed: (crashed|reached the time limit)", recorded)
    assert counterfactual.startswith("Did not fail")


def test_the_counterfactual_of_a_long_episode_has_a_frame_at_each_step_of_the_fix(show):
    class LongEnv(envs.MissedBrakeEnv):
        def __init__(self, render_mode=None):
            self.render_mode = render_mode

        def step(self, action):
            observation, reward, _, _, info = super().step(action)
            return observation, reward, self.step_index == 600, False, info

        def render(self):
            return np.full((20, 20, 3), 8 * self.step_index % 256, np.uint8)

    episodes = whyrl.record(envs.select_coast, LongEnv, 0)
    page = show(whyrl.explain(episodes, envs.select_coast, LongEnv, risk=False, budget=400, workers=1))
    frames = set()
    for _ in range(10):
        frames.add(page.locator(".panes img").last.get_attribute("src"))
        page.get_by_label("Step").press("ArrowRight")
    assert len(frames) == 10


def test_a_link_opens_an_episode_at_a_step(study, show):
    page = show(study)
    page.locator("tbody tr").nth(9).click()
    page.get_by_label("Step").fill("7")
    heading = page.inner_text("section:has(.panes) h2")
    link = page.get_by_role("link").get_attribute("href")
    page.goto("about:blank")
    page.goto(link)
    assert page.inner_text("section:has(.panes) h2") == heading
    assert get_shown_step(page) == 7


def test_a_group_filters_the_table_and_plays_its_worst_episode(study, show):
    page = show(study)
    groups = study.to_json()["groups"]
    assert {group["kind"] for group in groups} == {"crashed", "reached the time limit"}
    for index, group in enumerate(groups):
        page.locator(".groups button").nth(index).click()
        names = page.locator("tbody tr:visible td:first-child").all_inner_texts()
        assert sorted(names) == sorted(f"seed {seed}" for seed in group["seeds"])
        assert group["kind"] in page.inner_text("section:has(.panes) h2")
    page.locator(".groups button").last.click()
    assert page.locator("tbody tr:visible").count() == 24


def test_a_click_pins_the_step_and_a_hover_only_previews_one(study, show):
    page = show(study)
    chart = page.locator(".probability")
    width = chart.bounding_box()["width"]
    chart.hover(position={"x": width - 12, "y": 40})
    assert get_shown_step(page) == LENGTH
    page.locator("h1").hover()
    assert get_shown_step(page) == EVENT_STEP + 1
    chart.click(position={"x": 60, "y": 40})
    chart.hover(position={"x": width - 12, "y": 40})
    assert get_shown_step(page) == 0
    page.get_by_role("button", name="Unpin").click()
    chart.hover(position={"x": width - 12, "y": 40})
    assert get_shown_step(page) == LENGTH


def test_charts_keep_their_size_and_position_when_the_window_changes(study, show):
    page = show(study)
    page.locator("tbody tr").last.click()
    page.locator("tbody tr").nth(4).click()  # a failure without frames
    heights = [plot.bounding_box()["height"] for plot in page.locator(".chart-plot .svg-container").all()]
    for width, height in ((375, 700), (700, 375), (1200, 900)):
        page.set_viewport_size({"width": width, "height": height})
        page.wait_for_function(
            """() => [...document.querySelectorAll('.chart-plot')].every((plot) =>
            Math.abs(plot.querySelector('.main-svg').getBoundingClientRect().width - plot.clientWidth) < 2)"""
        )
        boxes = [plot.bounding_box() for plot in page.locator(".chart-plot .main-svg:first-child").all()]
        assert [box["height"] for box in boxes] == heights
        assert boxes[-1]["y"] + boxes[-1]["height"] < page.locator("table").bounding_box()["y"]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        for label, sparkline in zip(
            page.locator(".name").all(), page.locator(".sparkline").all(), strict=True
        ):
            label_box = label.bounding_box()
            sparkline_box = sparkline.bounding_box()
            is_left = label_box["x"] + label_box["width"] <= sparkline_box["x"]
            is_above = label_box["y"] + label_box["height"] <= sparkline_box["y"]
            assert is_left or is_above


def test_small_and_large_numbers_are_formatted_without_loss_or_si_prefixes(study, show):
    page = show(study)
    packed = pack_series(np.array([6, 5000, -0.4, 0, 1e-7, 6154, -2.22e-16]))
    formatted = page.evaluate("(packed) => unpackSeries(packed).map(formatNumber)", packed)
    assert formatted == ["6", "5000", "-0.4", "0", "1e-7", "6154", "0"]
    page.evaluate(
        """() => drawPlot(document.querySelector('.timeline .chart-plot'), [{ y: [0, 0.0002, 0.0004] }],
        { height: 200, yaxis: createAxis('risk') })"""
    )
    assert "0.0002" in page.locator(".timeline .ytick").all_text_contents()


def test_a_renderer_that_aborts_costs_only_the_frames():
    class AbortingEnv(RenderedGustEnv):
        def render(self):
            os.kill(os.getpid(), signal.SIGKILL)

    importlib.import_module("threadpoolctl")  # its own import sets a variable
    variables = dict(os.environ)
    study = explain_seeds(AbortingEnv, range(3))
    assert study.verified
    assert [clip for clips in study.clips.values() for clip in clips if clip.frames] == []
    assert dict(os.environ) == variables


def test_a_report_of_version_1_is_drawn(show):
    page = show(whyrl.load_result(Path(__file__).parent / "stored/results-1"))
    assert page.locator(".timeline .main-svg").count() > 0
    assert page.locator(".probability").is_hidden()
    assert page.locator(".panes figure").count() == 2
