"""Draws a report's charts in Matplotlib, sized for a column of a paper."""

import textwrap
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from whyrl.reporting.charts import unpack_series
from whyrl.reporting.document import Document, Exhibit

# From the Okabe-Ito palette, which stays distinct under color blindness.
_BLUE = "#0072b2"
_ORANGE = "#d55e00"
_GREEN = "#009e73"
_PURPLE = "#cc79a7"
_BAND_COLORS = {"better action": _GREEN, "onset": _PURPLE, "most sensitive": _BLUE}
_SERIES_COLORS = {"importance": _BLUE, "risk": _PURPLE}
_STYLE: Any = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=[_BLUE, _ORANGE, _GREEN, _PURPLE]),
    "legend.frameon": False,
    "text.parse_math": False,  # a user's name with dollar signs stays text
}
_CHART_WIDTH_INCHES = 3.4
_CHART_HEIGHT_INCHES = 2.6
_TIMELINE_WIDTH_INCHES = 5.5


def draw_figures(document: Document, episode_count: int) -> list[Figure]:
    """Return a figure for each chart in `document`, and a timeline for its first `episode_count` episodes.

    The gallery and the tree of bones exist only on the page.
    """
    figures: list[Figure] = []
    with matplotlib.rc_context(_STYLE):
        for exhibit in document.iterate_exhibits():
            match exhibit["kind"]:
                case "player":
                    figures.extend(_draw_timeline(track) for track in exhibit["tracks"][:episode_count])
                case "bars":
                    figures.append(_draw_bar_chart(exhibit))
                case "lines" | "dots":
                    figures.append(_draw_series_chart(exhibit))
                case "map":
                    figures.append(_draw_risk_map(exhibit))
    return figures


def _create_figure(width_inches: float, height_inches: float) -> Figure:
    return Figure(figsize=(width_inches, height_inches), dpi=200, layout="constrained")


def _draw_bar_chart(chart: Exhibit) -> Figure:
    rows = chart["rows"]
    figure = _create_figure(_CHART_WIDTH_INCHES, 0.6 + 0.18 * len(rows))
    axes = figure.subplots()
    for index, row in enumerate(rows):
        errors = np.abs([[row["value"] - row["low"]], [row["high"] - row["value"]]])
        color = "grey" if row["muted"] else _BLUE
        axes.errorbar(row["value"], index, xerr=errors, fmt="o", markersize=4, color=color)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set(xlabel=chart["x"], ylim=(len(rows) - 0.5, -0.5))
    if chart["reference"] is not None:
        axes.axvline(chart["reference"], color=_ORANGE, linestyle="--", linewidth=0.8)
    return figure


def _draw_series_chart(chart: Exhibit) -> Figure:
    figure = _create_figure(_CHART_WIDTH_INCHES, _CHART_HEIGHT_INCHES)
    axes = figure.subplots()
    is_scatter = chart["kind"] == "dots"
    style: dict[str, Any] = {"linestyle": "none"} if is_scatter else {"linewidth": 1}
    for (name, (x_values, y_values)), marker in zip(chart["series"].items(), cycle("os^D")):
        axes.plot(x_values, np.array(y_values, float), marker=marker, markersize=2.5, label=name, **style)
    if is_scatter:
        center = np.mean(axes.get_xlim())
        axes.axline((center, center), slope=1, color="grey", linewidth=0.6)
    axes.set(xlabel=chart["x"], ylabel=chart["y"])
    figure.legend(loc="outside upper center", ncols=3, fontsize=6)
    return figure


def _draw_risk_map(chart: Exhibit) -> Figure:
    figure = _create_figure(_CHART_WIDTH_INCHES, _CHART_HEIGHT_INCHES)
    axes = figure.subplots()
    risk = unpack_series(chart["risk"])
    order = np.argsort(risk)  # the highest risk is drawn last, so that it stays visible
    features = (0, min(1, len(chart["names"]) - 1))
    step_x, step_y = (unpack_series(chart["steps"][index])[order] for index in features)
    bone_x, bone_y = (unpack_series(chart["bones"][index]) for index in features)
    x_label, y_label = (chart["names"][index] for index in features)
    points = axes.scatter(step_x, step_y, s=2, c=risk[order], cmap="cividis")
    axes.plot(bone_x, bone_y, "x", color=_ORANGE, markersize=3)
    axes.set(xlabel=x_label, ylabel=y_label)
    figure.colorbar(points, label="risk")
    return figure


def _draw_timeline(track: Mapping[str, Any]) -> Figure:
    """Return the failure probability, importance, risk and cumulative reward, where `track` has them."""
    names = [name for name in ("probability", *_SERIES_COLORS) if track.get(name)]
    panel_count = len(names) + 1
    figure = _create_figure(_TIMELINE_WIDTH_INCHES, 1 + 0.9 * panel_count)
    panels = figure.subplots(panel_count, sharex=True, squeeze=False)[:, 0]
    *series_panels, reward_panel = panels
    for axes, name in zip(series_panels, names, strict=True):
        if name == "probability":
            _draw_probability(axes, track[name])
        else:
            values = unpack_series(track[name])
            axes.stairs(values, np.arange(len(values) + 1) - 0.5, color=_SERIES_COLORS[name], fill=True)
            axes.set_ylabel(name)
    for clip, color in zip(track["takes"], ("black", _GREEN), strict=False):
        cumulative_rewards = unpack_series(clip["rewards"]).cumsum()
        reward_panel.plot(cumulative_rewards, color=color, linewidth=1, label=clip["title"])
    reward_panel.set(xlabel="step", ylabel="reward so far")
    for axes in panels:
        _draw_markers(axes, track, is_in_legend=axes is reward_panel)
    panels[0].set_title(textwrap.fill(track["story"][0], 80), loc="left")
    figure.legend(loc="outside lower center", ncols=3, fontsize=7)
    return figure


def _draw_probability(axes: Any, points: list[list[float]]) -> None:
    steps, probabilities, lows, highs = np.transpose(points)
    axes.fill_between(steps, lows, highs, color=_ORANGE, alpha=0.2, linewidth=0)
    axes.plot(steps, probabilities, color=_ORANGE, marker="o", markersize=2, linewidth=1)
    axes.set(ylabel="failure\nprobability", ylim=(0, 1.05))


def _draw_markers(axes: Any, track: Mapping[str, Any], is_in_legend: bool) -> None:
    """Draw the bands of `track` and its point of no return."""
    prefix = "" if is_in_legend else "_"  # Matplotlib's legend skips a label that starts with an underscore
    for name, (start, stop) in track.get("bands", {}).items():
        color = _BAND_COLORS.get(name, _ORANGE)
        axes.axvspan(start - 0.5, stop - 0.5, color=color, alpha=0.25, linewidth=0, label=prefix + name)
    if (step := track.get("noReturn")) is not None:
        axes.axvline(step, color="black", linestyle="--", linewidth=0.8, label=f"{prefix}point of no return")
