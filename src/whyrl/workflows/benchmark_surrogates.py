"""`bench` with `surrogates`: run the agent and every surrogate as policies (BET section 4)."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from whyrl.core.episode import Episode, Episodes
from whyrl.core.evidence import Estimate
from whyrl.core.failure import FailureRule, create_failure_rule
from whyrl.core.progress import show_progress
from whyrl.evaluation.agreement import measure_agreement
from whyrl.evaluation.checkpoints import Arrays, Checkpoints
from whyrl.results.surrogate_benchmark import SurrogateBenchmarkResult, SurrogateScore
from whyrl.runners.simulator import Simulator
from whyrl.stats.intervals import bootstrap_mean, compute_wilson_interval
from whyrl.surrogates.lockstep import record_in_lockstep
from whyrl.surrogates.surrogate import Surrogate
from whyrl.workflows.distill import (
    DistillConfig,
    allocate_evaluation_seeds,
    create_surrogates,
    prepare_dataset,
)
from whyrl.workflows.distill_dataset import DistillationDataset
from whyrl.workflows.extras import require_extra
from whyrl.workflows.sources import require_agent


@dataclass(frozen=True)
class SurrogateBench:
    """The settings of a comparison of BET and its baselines: `SurrogateBench().run(episodes, simulator)`.

    Attributes:
        fail: The failure rule behind the win rate. Default: the environment's.
        random_state: The seed of whyrl's own random draws.
    """

    fail: str | None = None
    random_state: int = 0

    def __post_init__(self) -> None:
        require_extra("torch", "A benchmark of surrogates")

    def run(
        self, episodes: Episodes, simulator: Simulator | None, checkpoints: Path | None = None
    ) -> SurrogateBenchmarkResult:
        """Fit each surrogate on `episodes`, and run it as the policy on 200 other seeds.

        Args:
            episodes: The episodes to learn from.
            simulator: The simulator of the agent that produced them.
            checkpoints: A directory that stores each surrogate's scores, so that it is not fitted again.
        """
        return run_surrogate_bench(episodes, simulator, self, checkpoints)


def run_surrogate_bench(
    episodes: Episodes,
    simulator: Simulator | None,
    config: SurrogateBench,
    checkpoint_directory: Path | None = None,
) -> SurrogateBenchmarkResult:
    """Score the agent, which the result calls the teacher, and then each surrogate."""
    simulator = require_agent(simulator, "bench")
    rule = create_failure_rule(config.fail, episodes)
    distill_config = DistillConfig(random_state=config.random_state)
    dataset, test_episodes = prepare_dataset(episodes, simulator, distill_config)
    seeds = allocate_evaluation_seeds(episodes)
    teacher_episodes = simulator.record(seeds)

    # Behaviour identifies the agent: its episodes, and its labels for other states.
    digests = [np.frombuffer(episode.digest, np.uint8) for episode in (*episodes, *teacher_episodes)]
    labels = (dataset.extra.states, dataset.extra.actions) if dataset.extra else ()
    settings = [version("whyrl"), dict(simulator.origin), rule.expression, config.random_state]
    checkpoints = Checkpoints(checkpoint_directory, settings, *digests, *labels)

    scores = [_create_score("teacher", _collect_outcomes(teacher_episodes, rule), rule)]
    surrogates = create_surrogates(dataset, distill_config)
    with show_progress("Comparing", len(surrogates), "surrogates") as progress:
        for name in list(surrogates):
            surrogate = surrogates.pop(name)  # so that only one fitted model is in memory
            evaluate = partial(_evaluate_surrogate, surrogate, dataset, test_episodes, simulator, seeds, rule)
            arrays = checkpoints.load_or_compute(name, evaluate)
            *agreement, size, fit_seconds = arrays["fit"].tolist()
            score = _create_score(name, arrays, rule)._replace(
                agreement=Estimate(*agreement), size=f"{size:,.0f} {surrogate.unit}", fit_seconds=fit_seconds
            )
            scores.append(score)
            progress.update()
    return SurrogateBenchmarkResult(
        scores,
        episodes,
        not test_episodes.action.is_choice,
        len(seeds),
        rule.expression,
        config.random_state,
        [*dataset.notes, *simulator.notes],
        simulator.assumptions(),
    )


def _evaluate_surrogate(
    surrogate: Surrogate,
    dataset: DistillationDataset,
    test_episodes: Episodes,
    simulator: Simulator,
    seeds: Sequence[int],
    rule: FailureRule,
) -> Arrays:
    """Return the outcomes of `surrogate` on `seeds`, and "fit": its agreement, size and seconds to fit."""
    start_time = time.perf_counter()
    dataset.fit_surrogate(surrogate)
    fit_seconds = time.perf_counter() - start_time
    agreement = measure_agreement("", surrogate, test_episodes).agreement
    fit = np.array([*agreement, surrogate.size_, fit_seconds])
    return {"fit": fit, **_collect_outcomes(record_in_lockstep(surrogate, simulator, seeds), rule)}


def _collect_outcomes(episodes: Sequence[Episode], rule: FailureRule) -> Arrays:
    """Return "returns" and "failed", each of shape (episode_count,)."""
    return {
        "returns": np.array([episode.total_reward for episode in episodes]),
        "failed": np.array([rule(episode.ending) for episode in episodes]),
    }


def _create_score(name: str, outcomes: Arrays, rule: FailureRule) -> SurrogateScore:
    win_rate = None
    if rule.expression:
        failed = outcomes["failed"]
        win_rate = compute_wilson_interval(int(np.count_nonzero(~failed)), len(failed))
    return SurrogateScore(name, bootstrap_mean(outcomes["returns"]), win_rate)
