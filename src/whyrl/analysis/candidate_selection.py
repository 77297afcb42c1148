"""Screens, ranks and shortens candidate interventions, on draws that no confirmation test uses."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from typing import Literal

import numpy as np

from whyrl.analysis.candidates import Candidate, CandidateGenerator
from whyrl.analysis.reruns import CONFIRMATION_SAMPLE_COUNTS, Draw, Reruns, list_draws
from whyrl.core.seeding import Stream
from whyrl.core.spaces import SpaceSpec
from whyrl.stats.halving import HalvingRound, run_successive_halving

#: The branches that it takes to confirm a fix whose effect is weak.
WEAK_TEST_BRANCH_COUNT = 420
_MIN_SELECTION_DRAWS = 12
_MAX_SELECTION_DRAWS = 48
_DECISIVE_DRAW_COUNT = 7
_MAX_DETERMINISTIC_CANDIDATES = 8
_NEAR_BEST_FRACTION = 0.85  # of the best score, within which the earliest and shortest candidate wins


class CandidateSelector:
    """Selects among the candidates for one episode, and keeps a record of those that it has screened.

    Args:
        reruns: Runs the candidates.
        action: The action space.
        get_control_loss: Estimates the agent's own mean loss from a step on. It is used only for ranking.

    Attributes:
        generator: The source of candidates.
        screened: Every candidate that was screened, by key.
        helpful: Those that beat the recording on some draw, by key.
    """

    def __init__(self, reruns: Reruns, action: SpaceSpec, get_control_loss: Callable[[int], float]) -> None:
        self.reruns = reruns
        # Only the noise follows `random_state`, so that two studies disagree as little as possible.
        rng = np.random.default_rng((Stream.CANDIDATES, reruns.episode.seed or 0))
        self.generator = CandidateGenerator(reruns.episode, action, rng)
        self.screened: dict[object, Candidate] = {}
        self.helpful: dict[object, Candidate] = {}
        self._objective = reruns.objective
        self._get_control_loss = get_control_loss
        self._recorded_loss = self._objective.compute_loss(reruns.episode.ending)
        self._max_draw_count = max(
            reruns.count_affordable(1 / 50, _MAX_SELECTION_DRAWS),
            reruns.count_affordable(1 / 12, _MIN_SELECTION_DRAWS),
            2,
        )
        self._mean_losses: dict[object, float] = {}  # on selection draws, by key

    @cached_property
    def coarse_tiles(self) -> list[Candidate]:
        """Candidates that cover the whole episode at the coarse resolution."""
        return self.generator.generate_coarse_tiles(self.reruns.count_affordable(0.35))

    def screen_candidates(self, candidates: Sequence[Candidate], draws: Sequence[Draw]) -> list[Candidate]:
        """Return the `candidates` that beat the recording on any of `draws`, best first."""
        if not (candidates and draws):
            return []
        candidates = list({candidate.key: candidate for candidate in candidates}.values())
        losses = self.reruns.sample_losses(candidates, draws)
        self.screened |= {candidate.key: candidate for candidate in candidates}
        is_helpful = losses.min(axis=1) < self._recorded_loss
        survivors = list(compress(candidates, is_helpful))
        self.helpful |= {candidate.key: candidate for candidate in survivors}
        return [candidate for _, candidate in self._rank(survivors, losses[is_helpful].mean(axis=1))]

    def select_best(self, candidates: Sequence[Candidate], budget_fraction: float) -> Candidate | None:
        """Return the best of `candidates` by successive halving on fresh noise, or None if none gains enough.

        Args:
            candidates: The candidates, best first.
            budget_fraction: The fraction of the remaining budget that sizes the rounds.
        """
        reruns = self.reruns
        round_budget = reruns.count_affordable(budget_fraction) // 3
        draw_count = 0

        def run_round(survivors: Sequence[Candidate], round_index: int) -> HalvingRound[Candidate]:
            nonlocal draw_count
            draw_count = min(self._max_draw_count, max(3, 2 * draw_count + 1))
            if not reruns.has_varied:
                survivors = survivors[:_MAX_DETERMINISTIC_CANDIDATES]
                draw_count = 2
            scores, is_final = self._score_candidates(survivors, draw_count)
            survivor_count = max(2, min(math.ceil(len(survivors) / 2), round_budget // (draw_count + 1)))
            return HalvingRound(scores, len(scores) if is_final else survivor_count, is_final)

        ranked = run_successive_halving(
            self._limit_candidates(candidates, max(2, round_budget // 3)), run_round
        )
        if not ranked:
            return None
        best_score, _ = ranked[0]
        finalists = [candidate for score, candidate in ranked if score >= _NEAR_BEST_FRACTION * best_score]
        return min(finalists, key=lambda candidate: (candidate.window.stop, candidate.width))

    def is_strong(self, candidate: Candidate) -> bool:
        """Return whether `candidate`, a result of `select_best`, is worth testing at once."""
        control_loss = self._get_control_loss(candidate.window.start)
        return self._objective.is_strong(self._mean_losses[candidate.key], control_loss)

    def sort_best_first(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Return `candidates`, which are results of `select_best`, in descending order of score."""
        losses = np.array([self._mean_losses[candidate.key] for candidate in candidates])
        return [candidate for _, candidate in self._rank(candidates, losses)]

    def refine_window(self, candidate: Candidate) -> Candidate:
        """Return `candidate`, a result of `select_best`, moved to its best nearby window and trimmed."""
        return self._trim_window(self._select_best_neighbor(candidate))

    def _rank(self, candidates: Sequence[Candidate], losses: np.ndarray) -> list[tuple[float, Candidate]]:
        """Return (score, candidate) pairs, best first. Ties go to the earlier stop, then the shorter."""
        scored = [
            (self._objective.compute_score(loss, self._get_control_loss(candidate.window.start)), candidate)
            for candidate, loss in zip(candidates, losses.tolist(), strict=True)
        ]
        return sorted(scored, key=lambda pair: (-pair[0], pair[1].window.stop, pair[1].width))

    def _limit_candidates(self, candidates: Sequence[Candidate], capacity: int) -> Sequence[Candidate]:
        """Return up to `capacity` candidates. Many tie after screening, so one more draw ranks a sample."""
        if len(candidates) <= capacity:
            return candidates
        indices = np.linspace(0, len(candidates) - 1, min(len(candidates), 4 * capacity)).astype(int)
        sample = [candidates[index] for index in indices]
        losses = self.reruns.sample_losses(sample, list_draws(Stream.SELECTION, 1))[:, 0]
        return [candidate for _, candidate in self._rank(sample, losses)[:capacity]]

    def _score_candidates(
        self, candidates: Sequence[Candidate], draw_count: int
    ) -> tuple[list[tuple[float, Candidate]], bool]:
        """Return the scores of the promising candidates, and whether more draws would be of no use."""
        reruns = self.reruns
        losses = reruns.sample_losses(candidates, list_draws(Stream.SELECTION, draw_count)).mean(axis=1)
        self._mean_losses |= {candidate.key: loss for candidate, loss in zip(candidates, losses, strict=True)}
        control_losses = np.array(
            [self._get_control_loss(candidate.window.start) for candidate in candidates]
        )
        min_gains = np.array([self._objective.get_min_gain(loss) for loss in control_losses])
        is_promising = control_losses - losses > 0.75 * min_gains
        if reruns.has_varied and draw_count < min(_DECISIVE_DRAW_COUNT, self._max_draw_count):
            is_promising[:] = True  # a good candidate can fail its first few draws
        is_decided = draw_count >= _DECISIVE_DRAW_COUNT and any(
            map(self._objective.is_decisive, losses, control_losses, strict=True)
        )
        scores = self._rank(list(compress(candidates, is_promising)), losses[is_promising])
        return scores, is_decided or draw_count == self._max_draw_count or not reruns.has_varied

    def _select_best_neighbor(self, candidate: Candidate) -> Candidate:
        """Return the best of `candidate` and its shifted and widened copies."""
        start = candidate.window.start
        width = candidate.width
        control_loss = self._get_control_loss(start)
        # Where failure is still unlikely, a few draws cannot tell neighbours apart.
        if control_loss < 0.5 or self._objective.is_decisive(self._mean_losses[candidate.key], control_loss):
            return candidate
        if self.reruns.count_affordable() < WEAK_TEST_BRANCH_COUNT // 2:
            return candidate
        offsets = sorted({0, -1, 1, -(width // 3), width // 3})
        neighbors = [
            candidate.shift(start + offset, factor * width)
            for offset in offsets
            for factor in (1, 2)
            if 0 <= start + offset < self.reruns.episode.length
        ]
        return self.select_best(neighbors, 0.2) or candidate

    def _trim_window(self, candidate: Candidate) -> Candidate:
        """Bisect for the earliest stop, and then the latest start, that keep at least 75% of the gain."""
        reruns = self.reruns
        draws = list_draws(Stream.SELECTION, self._max_draw_count if reruns.has_varied else 1)
        (losses,) = reruns.sample_losses([candidate], draws)
        gain = self._get_control_loss(candidate.window.start) - losses.mean()
        standard_error = losses.std() * math.sqrt(2 / len(draws))
        max_loss = losses.mean() + np.clip(standard_error, 0.1 * gain, 0.25 * gain)
        reserved_count = min(4 * CONFIRMATION_SAMPLE_COUNTS[0], reruns.count_affordable(0.6))

        def is_gain_preserved(trimmed: Candidate) -> bool:
            # A window that is too short usually shows it on the first few draws.
            if reruns.sample_losses([trimmed], draws[:4]).mean() > losses.mean() + 0.7 * gain:
                return False
            return reruns.sample_losses([trimmed], draws).mean() <= max_loss

        def bisect_bound(best: Candidate, bound: Literal["start", "stop"]) -> Candidate:
            passing, failing = best.window if bound == "start" else reversed(best.window)
            while abs(passing - failing) > max(1, best.width // 5):
                if reruns.count_affordable() < reserved_count + len(draws):
                    break
                middle = (passing + failing) // 2
                trimmed = best.trim(*best.window._replace(**{bound: middle}))
                if is_gain_preserved(trimmed):
                    best = trimmed
                    passing = middle
                else:
                    failing = middle
            return best

        return bisect_bound(bisect_bound(candidate, "stop"), "start")
