"""Table rows, JSON rows and charts that several kinds of result share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from whyrl.core.episode import Episode
from whyrl.core.evidence import Estimate
from whyrl.evaluation.fidelity import Fidelity
from whyrl.reporting.charts import create_bar_chart
from whyrl.reporting.document import Exhibit, Table
from whyrl.reporting.sentences import format_interval, format_number

EPISODE_HEADER = ("episode", "steps", "return", "failed")
RRD_DEFINITION = (
    "RRD is how far random actions in the chosen window move the return, as a multiple of a random window."
)


def serialize_episode(episode: Episode, failed: bool) -> dict[str, Any]:
    """Return the JSON fields that identify `episode`, and whether it `failed`."""
    return {
        "id": episode.id,
        "seed": episode.seed,
        "length": episode.length,
        "return": episode.total_reward,
        "failed": failed,
    }


def format_episode_cells(episode: Episode, failed: bool | None) -> list[str]:
    """Return the cells of `episode` under EPISODE_HEADER. `failed` is None if there is no failure rule."""
    failed_cell = {True: "yes", False: "no", None: "unknown"}[failed]
    return [episode.name, str(episode.length), format_number(episode.total_reward), failed_cell]


def build_fidelity_table(scores: Sequence[Fidelity]) -> Table:
    """Return a table with a row for each of `scores`."""
    rows = [
        [
            score.method,
            format_interval(score.effect),
            format_interval(score.rrd, ".2f"),
            format_interval(score.share_of_ceiling, ".0%"),
        ]
        for score in scores
    ]
    return Table(("window chosen by", "change in return", "RRD", "share of ceiling"), rows)


def build_rrd_exhibits(rrds: Mapping[str, Estimate | None], controls: Collection[str]) -> list[Exhibit]:
    """Return a bar chart in descending order of RRD, or no chart if no method has one.

    Args:
        rrds: The RRD of each method, by name.
        controls: The methods to draw in grey.
    """
    defined = [(method, rrd) for method, rrd in rrds.items() if rrd]
    if not defined:
        return []
    ranked = dict(sorted(defined, key=lambda item: -item[1].value))
    return [create_bar_chart("RRD (1 is chance; grey marks are controls)", ranked, controls, reference=1)]


def get_agreement_label(is_binned: bool) -> str:
    """Return the name of a surrogate's agreement. `is_binned` if actions were grouped into bins."""
    return "action-bin agreement" if is_binned else "agreement"


def build_agreement_chart(
    agreements: Mapping[str, Estimate], is_binned: bool, baselines: Collection[str]
) -> Exhibit:
    """Return a bar chart of agreement, in percent.

    Args:
        agreements: The agreement of each surrogate from 0 to 1, by name.
        is_binned: Whether actions were grouped into bins.
        baselines: The surrogates to draw in grey.
    """
    percentages = {
        method: Estimate(*(100 * bound for bound in agreement)) for method, agreement in agreements.items()
    }
    return create_bar_chart(f"{get_agreement_label(is_binned)} on unseen episodes, %", percentages, baselines)
