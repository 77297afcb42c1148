"""The result of `distill`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from whyrl.core.episode import Episode, Episodes
from whyrl.evaluation.agreement import AgreementScore, CopyVerdict, Returns
from whyrl.evaluation.pairing import Pairing
from whyrl.io.files import AGENT_FILE
from whyrl.results.result import FileWriter, Result
from whyrl.surrogates.bet import BET
from whyrl.surrogates.bones import Bone
from whyrl.surrogates.episode_risk import locate_bones
from whyrl.surrogates.perturbation import Perturbation


class Moment(NamedTuple):
    """An error-prone step.

    Attributes:
        episode: The test episode that holds the step.
        step: The index of the step.
        risk: BET's estimate of the probability that noise flips the decision.
        confused_with: The action to which it most likely flips.
        perturbation: The smallest change of state that was found to flip it, if any.
    """

    episode: Episode
    step: int
    risk: float
    confused_with: Any
    perturbation: Perturbation | None


@dataclass(frozen=True, eq=False, repr=False)
class Distillation(Result):
    """A BET copy of a policy, its agreement with the policy, and its baselines.

    Attributes:
        bet: The copy.
        training: The episodes from which it learned.
        test: The held-out episodes on which agreement was measured.
        standings: The agreement of `bet`, then of each baseline.
        pairing: The agent and the copy on new seeds. None from logs, where the copy cannot be run.
        returns: The mean returns in `pairing`, or None.
        verdict: Whether the copy can replace the agent.
        moments: The most error-prone steps in `test`.
        portraits: For the first bones of `rank_bones`, at most one WebP frame each, by step.
        extra_labels: The number of states outside `training` that the agent labelled.
        random_state: The seed of the distillation.
        notes: Warnings for the user.
        assumptions: What was inferred about the source.
    """

    bet: BET
    training: Episodes
    test: Episodes
    standings: Sequence[AgreementScore]
    pairing: Pairing | None
    returns: Returns | None
    verdict: CopyVerdict
    moments: Sequence[Moment]
    portraits: Sequence[Mapping[int, bytes]]
    extra_labels: int
    random_state: int
    notes: Sequence[str]
    assumptions: Sequence[str]
    extra_files = (AGENT_FILE,)

    @property
    def verified(self) -> bool:
        """Whether the copy was run in the environment."""
        return self.returns is not None

    @property
    def is_binned(self) -> bool:
        """Whether actions were grouped into bins, so that agreement means the same bin."""
        return self.bet.codebook_ is not None

    @property
    def failure_rates(self) -> dict[str, float] | None:
        """The failure rates of "agent" and "surrogate". None with no failure rule, or from logs."""
        if self.pairing is None or not self.pairing.rule.expression:
            return None
        agent_rate, surrogate_rate = self.pairing.failed.mean(axis=1).tolist()
        return {"agent": agent_rate, "surrogate": surrogate_rate}

    def rank_bones(self) -> list[tuple[Bone, Episode, int]]:
        """Return each bone with its training episode and step, by descending fraction of decisions."""
        return sorted(locate_bones(self.bet, self.training), key=lambda located: -located[0].share)

    def rank_features(self, bones: Sequence[Bone]) -> list[int]:
        """Return the feature indices by how many decisions they characterise, continuous features first.

        Args:
            bones: The bones whose traits are counted.
        """
        weights = np.zeros(len(self.bet.space_.discrete))
        for bone in bones:
            weights[[trait.feature for trait in bone.traits]] += bone.share
        return np.lexsort((-weights, self.bet.space_.discrete)).tolist()

    def rank_perturbed_features(self, moment: Moment) -> list[tuple[int, float]]:
        """Return the index and change of each feature that the perturbation of `moment` moves.

        The largest change in standard deviations comes first.
        """
        if moment.perturbation is None:
            return []
        changes = moment.perturbation.state - moment.episode.states[moment.step]
        order = np.argsort(-np.abs(changes / self.bet.space_.scale))
        return [(index, changes[index]) for index in order[: np.count_nonzero(changes)].tolist()]

    def _get_extra_writers(self) -> dict[str, FileWriter]:
        return {AGENT_FILE: self.bet.save}
