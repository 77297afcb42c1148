"""Fidelity: how much randomising a selected window changes the return.

The relative reward difference (RRD; Yu et al., 2023, equation 8) is that effect divided by the effect of a
uniformly random window.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from whyrl.core.branch import Branch, BranchRunner
from whyrl.core.episode import Episode, Episodes, Window
from whyrl.core.errors import InputError, require_count
from whyrl.core.evidence import Estimate
from whyrl.core.intervention import RandomActions
from whyrl.core.seeding import Stream
from whyrl.explainers.base import get_window_width
from whyrl.explainers.exhaustive import Exhaustive
from whyrl.stats.intervals import bootstrap_mean, bootstrap_ratio

CEILING = "exhaustive search"
RANDOM = "random window"


class Fidelity(NamedTuple):
    """The fidelity of one method or control. A ratio is None if its denominator is zero.

    Attributes:
        method: Its name.
        effect: The mean absolute change in return.
        rrd: `effect` divided by that of a random window.
        share_of_ceiling: `effect` divided by that of exhaustive search.
    """

    method: str
    effect: Estimate
    rrd: Estimate | None
    share_of_ceiling: Estimate | None


def fidelity(
    episodes: Episodes,
    windows: Mapping[str, Sequence[Window | None]],
    simulator: BranchRunner,
    *,
    window: int | None = None,
    draws: int = 32,
    random_state: int = 0,
) -> list[Fidelity]:
    """Score each method's windows on random draws that no explainer has used, beside the controls.

    The controls are exhaustive search, the first window, the last window and a random window.

    Args:
        episodes: The explained episodes.
        windows: For each method's name, one window per episode. None, for an episode with no critical
            window, is scored as a random window. A key "exhaustive search" saves running that search.
        simulator: A `whyrl.Simulator`, or another runner that can branch `episodes`.
        window: The steps in every window. Default: 5% of each episode.
        draws: The random-action branches that score each window.
        random_state: The seed of those branches.

    Returns:
        A row for each method and control. The intervals resample the episodes, or the draws if there is
        only one episode.
    """
    require_count("draws", draws)
    widths = [get_window_width(episode.length, window) for episode in episodes]
    for method, method_windows in windows.items():
        _validate_windows(method, method_windows, episodes, widths)
    all_windows = dict(windows)
    if CEILING not in all_windows:
        explanations = Exhaustive(window, random_state=random_state).explain(episodes, simulator)
        all_windows[CEILING] = [explanation.window for explanation in explanations]
    all_windows |= select_control_windows(episodes, widths)

    scorer = WindowScorer(episodes, simulator, draws, random_state)
    effects = {method: scorer.measure_effects(selected, widths) for method, selected in all_windows.items()}
    return [
        Fidelity(
            method,
            effect=bootstrap_mean(values),
            rrd=bootstrap_ratio(values, effects[RANDOM]),
            share_of_ceiling=bootstrap_ratio(values, effects[CEILING]),
        )
        for method, values in effects.items()
    ]


def select_control_windows(episodes: Episodes, widths: Sequence[int]) -> dict[str, Sequence[Window | None]]:
    """Return the first, the last and a random (None) window of each episode, by the control's name."""
    last_windows = [
        Window(episode.length - width, episode.length)
        for episode, width in zip(episodes, widths, strict=True)
    ]
    return {
        "first window": [Window(0, width) for width in widths],
        "last window": last_windows,
        RANDOM: [None] * len(episodes),
    }


class WindowScorer:
    """Measures the effects of windows in `episodes`, and caches them: methods often select the same one.

    The arguments are as in `fidelity`.
    """

    def __init__(self, episodes: Episodes, simulator: BranchRunner, draws: int, random_state: int) -> None:
        self.episodes = episodes
        self.simulator = simulator
        self.draws = draws
        self.random_state = random_state
        self._cache: dict[tuple[Episode, Window | None, int], np.ndarray] = {}

    def measure_effects(self, windows: Sequence[Window | None], widths: Sequence[int]) -> np.ndarray:
        """Return the mean effect of each episode's window, or each draw's effect if there is one episode.

        Args:
            windows: One per episode. None is a random window.
            widths: The steps in each window.
        """
        keys = list(zip(self.episodes, windows, widths, strict=True))
        if missing_keys := [key for key in keys if key not in self._cache]:
            new_episodes, new_windows, new_widths = zip(*missing_keys, strict=True)
            new_effects = measure_fresh_effects(
                new_episodes, new_windows, new_widths, self.simulator, self.draws, self.random_state
            )
            self._cache.update(zip(missing_keys, new_effects, strict=True))
        effects = np.array([self._cache[key] for key in keys])
        return effects.mean(axis=1) if len(keys) > 1 else effects[0]


def measure_fresh_effects(
    episodes: Sequence[Episode],
    windows: Sequence[Window | None],
    widths: Sequence[int],
    simulator: BranchRunner,
    draws: int,
    random_state: int,
    stream: Stream = Stream.SCORE,
) -> np.ndarray:
    """Return the absolute change in return from randomising each window, of shape (episodes, draws).

    Args:
        episodes: The episodes to branch.
        windows: One per episode. None gives a new random window in each draw.
        widths: The steps in each window.
        simulator: Runs the branches.
        draws: The branches per episode.
        random_state: The seed of the random actions and windows.
        stream: The random stream, which must not be one that selected `windows`.
    """
    branches = []
    for episode, window, width in zip(episodes, windows, widths, strict=True):
        # Stratified sampling: the starts are uniform, with less variance than independent ones.
        offsets = np.random.default_rng((random_state, stream, episode.seed or 0)).random(draws)
        starts = ((np.arange(draws) + offsets) / draws * (episode.length - width + 1)).astype(int)
        for draw, start in enumerate(starts.tolist()):
            intervention = RandomActions(random_state, stream, draw)
            branches.append(Branch(episode, window or Window(start, start + width), intervention))
    return simulator.measure_effects(branches, "Scoring").reshape(len(episodes), draws)


def _validate_windows(
    method: str, windows: Sequence[Window | None], episodes: Episodes, widths: Sequence[int]
) -> None:
    if len(windows) != len(episodes):
        raise InputError(
            f"windows[{method!r}] must have one window per episode: {len(episodes)}, not {len(windows)}."
        )
    for index, (window, episode, width) in enumerate(zip(windows, episodes, widths, strict=True)):
        if window is None:
            continue
        if window.stop - window.start != width or not 0 <= window.start <= episode.length - width:
            raise InputError(
                f"windows[{method!r}][{index}] must be of the width that `window` sets ({width}) and inside "
                f"the episode's {episode.length} steps, not {tuple(window)}."
            )
