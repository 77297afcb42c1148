"""Charts as plain data, which Plotly draws on the page and Matplotlib draws for print."""

import base64
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from whyrl.core.evidence import Estimate

#: The x values and the y values of each series, by its name.
type NamedSeries = Mapping[str, tuple[Sequence[Any], Sequence[Any]]]


def create_bar_chart(
    title: str, values: Mapping[str, Estimate], muted: Collection[str] = (), reference: float | None = None
) -> dict[str, Any]:
    """Return a chart of estimates with their intervals.

    Args:
        title: The label of the x axis.
        values: The estimates by name, from top to bottom.
        muted: The names to draw in grey, such as those of controls.
        reference: The x value of a vertical line.
    """
    rows = [{"name": name, **value._asdict(), "muted": name in muted} for name, value in values.items()]
    return {"kind": "bars", "x": title, "rows": rows, "reference": reference}


def create_line_chart(x_label: str, y_label: str, series: NamedSeries) -> dict[str, Any]:
    """Return a chart with a line for each of `series`, on axes labelled `x_label` and `y_label`."""
    points = {name: [list(x_values), list(y_values)] for name, (x_values, y_values) in series.items()}
    return {"kind": "lines", "x": x_label, "y": y_label, "series": points}


def create_scatter_chart(x_label: str, y_label: str, series: NamedSeries) -> dict[str, Any]:
    """Return a scatter plot of paired values, with the diagonal x = y. Arguments are as for a line chart."""
    return create_line_chart(x_label, y_label, series) | {"kind": "dots"}


def pack_series(values: np.ndarray) -> str:
    """Return `values`, of shape (n,), as base64 of the three high bytes of each float32.

    That keeps nearly five significant digits in four characters.
    """
    rounded = values.astype("<f4").view("<u4") + np.uint32(128)  # half the range of the dropped byte
    high_bytes = rounded.view(np.uint8).reshape(-1, 4)[:, 1:]
    return base64.b64encode(high_bytes.tobytes()).decode()


def unpack_series(packed: str) -> np.ndarray:
    """Return the values, of shape (n,), that `pack_series` encoded as `packed`."""
    high_bytes = np.frombuffer(base64.b64decode(packed), np.uint8).reshape(-1, 3)
    return np.pad(high_bytes, ((0, 0), (1, 0))).view("<f4").ravel().astype(float)
