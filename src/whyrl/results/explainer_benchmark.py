"""The result of `bench`, for explainers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from whyrl.core.episode import Episodes
from whyrl.evaluation.explainer_benchmark import ExplainerScore
from whyrl.results.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class ExplainerBenchmarkResult(Result):
    """The fidelity, stability and cost of each explainer.

    Attributes:
        episodes: The episodes on which the explainers were scored.
        records: The scores of the explainers, then of exhaustive search, then of the other controls.
        settings: The benchmark's settings, including "runs", "fit_episodes", "draws" and "random_state".
        notes: Warnings for the user.
        assumptions: What was inferred about the source.
    """

    episodes: Episodes
    records: Sequence[ExplainerScore]
    settings: Mapping[str, Any]
    notes: Sequence[str]
    assumptions: Sequence[str]

    @property
    def control_methods(self) -> list[str]:
        """The methods that are not ranked: exhaustive search, and those with no RRD per run."""
        return [record.method for record in self.records if _is_control(record)]

    @property
    def best_record(self) -> ExplainerScore | None:
        """The score of the explainer with the highest RRD over its runs, or None if none has an RRD."""
        ranked = [record for record in self.records if not _is_control(record)]
        return max(ranked, key=lambda record: sum(record.rrd_by_run), default=None)


def _is_control(record: ExplainerScore) -> bool:
    return record.method == "exhaustive" or not record.rrd_by_run
