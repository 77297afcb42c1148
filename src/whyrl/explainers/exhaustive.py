"""Exhaustive search: branch every window. It is the upper bound on fidelity, and the slowest method."""

from dataclasses import dataclass

import numpy as np

from whyrl.core.branch import Branch, BranchRunner
from whyrl.core.episode import Episode, Episodes, Window
from whyrl.core.errors import require_count
from whyrl.core.intervention import RandomActions
from whyrl.core.progress import show_progress
from whyrl.core.seeding import Stream
from whyrl.explainers.base import Explainer, Explanation, get_window_width

_ROUND_COUNT = 5


@dataclass
class Exhaustive(Explainer):
    """Exhaustive search, the ceiling for fidelity.

    Every window is branched `draws` times. Four more rounds each keep the best quarter of the windows and
    double their draws. Otherwise an outlier draw could select the window, and lower the ceiling.

    Args:
        window: The steps in a window. Default: 5% of each episode.
        draws: The random-action branches of each window in the first round.
        random_state: The seed of the random actions.
    """

    verifies = True
    is_ceiling = True

    window: int | None = None
    draws: int = 2
    random_state: int = 0

    def explain(self, episodes: Episodes, simulator: BranchRunner | None = None) -> list[Explanation]:
        """Return an explanation of each of `episodes`, by branching them in `simulator`."""
        require_count("draws", self.draws)
        runner = self._require_simulator(simulator)
        explanations = []
        with show_progress("Exhaustive search", len(episodes), "episodes") as bar:
            for episode in episodes:
                explanations.append(self._search_episode(episode, runner))
                bar.update()
        return explanations

    def _search_episode(self, episode: Episode, runner: BranchRunner) -> Explanation:
        width = get_window_width(episode.length, self.window)
        starts = np.arange(episode.length - width + 1)
        mean_effects = np.zeros(len(starts))
        draw_count = 0
        for round_index in range(_ROUND_COUNT):
            new_draw_count = self.draws * 2**round_index
            interventions = [
                RandomActions(self.random_state, Stream.CEILING, draw)
                for draw in range(draw_count, new_draw_count)
            ]
            branches = [
                Branch(episode, Window(start, start + width), intervention)
                for start in starts.tolist()
                for intervention in interventions
            ]
            effect_sums = runner.measure_effects(branches).reshape(len(starts), -1).sum(axis=1)
            mean_effects[starts] = (mean_effects[starts] * draw_count + effect_sums) / new_draw_count
            draw_count = new_draw_count
            ranked_starts = starts[np.argsort(-mean_effects[starts], kind="stable")]
            starts = ranked_starts[: max(2, len(ranked_starts) // 4)]
        return Explanation.from_windows(mean_effects, width, int(starts[0]))
