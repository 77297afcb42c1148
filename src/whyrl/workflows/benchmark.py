"""`bench`: score every explainer on the same episodes (AIRS section 6)."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from whyrl.core.episode import Episodes
from whyrl.core.errors import InputError, ReplayError, require_count
from whyrl.core.progress import show_progress
from whyrl.core.seed_allocation import FIRST_TRAINING_SEED, FIRST_TUNING_SEED, allocate_seeds
from whyrl.envs.factory import EnvSource
from whyrl.evaluation.checkpoints import Checkpoints
from whyrl.evaluation.explainer_benchmark import ExplainerBenchmark
from whyrl.evaluation.fidelity import WindowScorer, select_control_windows
from whyrl.explainers import BENCHMARK_METHODS
from whyrl.results.explainer_benchmark import ExplainerBenchmarkResult
from whyrl.runners.simulator import Simulator
from whyrl.workflows.extras import require_explainer, require_extra
from whyrl.workflows.options import RunOptions, require_known_keywords
from whyrl.workflows.replay import require_replay
from whyrl.workflows.sources import open_replay_simulator, require_agent

if TYPE_CHECKING:
    from whyrl.results.surrogate_benchmark import SurrogateBenchmarkResult

DEFAULT_SEEDS = range(50)
_MAX_TUNING_EPISODES = 100


@dataclass(frozen=True)
class Bench:
    """The settings of a comparison of explainers: `whyrl.Bench().run(episodes, simulator)`.

    Attributes:
        methods: The names of the explainers. Default: all, which needs the sb3 extra.
        runs: The number of runs of each method, from consecutive random states, to measure its stability.
        fit_episodes: The number of episodes, on other seeds, that learned methods are fitted on.
        draws: The number of random action sequences that score each window.
        window: The number of steps in a critical window. Default: 5% of each episode.
        ablations: Whether to also vary the step filter and the window length.
        tune: Whether to select each learned method's settings on separate episodes.
        random_state: The seed of whyrl's own random draws.
    """

    methods: Sequence[str] = ()
    runs: int = 3
    fit_episodes: int = 1000
    draws: int = 8
    window: int | None = None
    ablations: bool = False
    tune: bool = True
    random_state: int = 0

    def __post_init__(self) -> None:
        for name in ("runs", "fit_episodes", "draws"):
            require_count(name, getattr(self, name))
        if not self.methods:
            require_extra("sb3", "A benchmark of every method")
        for method in self.methods:
            require_explainer(method)

    def run(
        self, episodes: Episodes, simulator: Simulator | None, checkpoints: Path | None = None
    ) -> ExplainerBenchmarkResult:
        """Score each method on `episodes`.

        Args:
            episodes: The episodes to explain. Each must replay.
            simulator: The simulator of the agent that produced them.
            checkpoints: A directory that stores each finished run, so that it is not repeated.
        """
        return run_bench(episodes, simulator, self, checkpoints)


def bench(
    episodes: Episodes,
    agent: Any,
    env: EnvSource | None = None,
    *,
    methods: Sequence[str] = (),
    runs: int = 3,
    fit_episodes: int = 1000,
    draws: int = 8,
    window: int | None = None,
    ablations: bool = False,
    tune: bool = True,
    surrogates: bool = False,
    fail: str | None = None,
    random_state: int = 0,
    checkpoints: str | PathLike[str] | None = None,
    **options: Unpack[RunOptions],
) -> ExplainerBenchmarkResult | SurrogateBenchmarkResult:
    """Compare the explainers, or the surrogates, on one agent.

    Args:
        episodes: Episodes of `agent`, from `record` or `read_episodes`.
        agent: The agent, as `load_agent` takes it, or an open `Simulator`.
        env: The environment's id or factory. A bundled task has a default.
        methods: As in `Bench`.
        runs: As in `Bench`.
        fit_episodes: As in `Bench`.
        draws: As in `Bench`.
        window: As in `Bench`.
        ablations: As in `Bench`.
        tune: As in `Bench`.
        surrogates: Whether to compare BET and its baselines, as `SurrogateBench` does. The settings of
            `Bench` then have no effect.
        fail: With `surrogates`: the failure rule behind the win rate. Default: the environment's.
        random_state: The seed of whyrl's own random draws.
        checkpoints: A directory that stores each finished run, so that it is not repeated.
        **options: How the agent is loaded and simulated.

    Returns:
        The scores of each method.
    """
    from whyrl.workflows.benchmark_surrogates import SurrogateBench  # scikit-learn is slow to import

    require_known_keywords(bench, options, RunOptions)
    config: Bench | SurrogateBench
    if surrogates:
        config = SurrogateBench(fail, random_state)
    else:
        config = Bench(methods, runs, fit_episodes, draws, window, ablations, tune, random_state)
    with open_replay_simulator(episodes, agent, env, **options) as simulator:
        return config.run(episodes, simulator, None if checkpoints is None else Path(checkpoints))


def run_bench(
    episodes: Episodes, simulator: Simulator | None, config: Bench, checkpoint_directory: Path | None = None
) -> ExplainerBenchmarkResult:
    """Score the explainers, then exhaustive search, which is the ceiling, then the control windows."""
    simulator = require_agent(simulator, "bench")
    episodes = require_replay(episodes, simulator)
    benchmark = _create_benchmark(episodes, simulator, config, checkpoint_directory)
    (exhaustive_run,) = benchmark.run_method("exhaustive", [config.random_state])
    ceiling = exhaustive_run["effects"]

    random_states = range(config.random_state, config.random_state + config.runs)
    methods = [name for name in dict.fromkeys(config.methods or BENCHMARK_METHODS) if name != "exhaustive"]
    scores = []
    notes = []
    with show_progress("Comparing", len(methods), "methods") as progress:
        for method in methods:
            try:
                scores.append(
                    benchmark.summarize_runs(method, benchmark.run_method(method, random_states), ceiling)
                )
            except InputError as error:
                if config.methods or isinstance(error, ReplayError):
                    raise
                notes.append(f"{method} is left out. {error}")
            progress.update()
    scores.append(benchmark.summarize_runs("exhaustive", [exhaustive_run], ceiling))
    for name, windows in select_control_windows(episodes, benchmark.widths).items():
        scores.append(benchmark.score_control(name, windows, ceiling))

    settings = {
        "runs": config.runs,
        "fit_episodes": config.fit_episodes,
        "draws": config.draws,
        "tune": config.tune,
        "random_state": config.random_state,
        "window": benchmark.window,
    }
    notes += simulator.notes
    return ExplainerBenchmarkResult(episodes, scores, settings, notes, simulator.assumptions())


def _create_benchmark(
    episodes: Episodes, simulator: Simulator, config: Bench, checkpoint_directory: Path | None
) -> ExplainerBenchmark:
    """Record the episodes to fit and tune on, and key the checkpoints by everything that a run depends on."""
    training = simulator.record(allocate_seeds(episodes, FIRST_TRAINING_SEED, config.fit_episodes))
    scorer = WindowScorer(episodes, simulator, config.draws, config.random_state)
    window = config.window or episodes.origin.get("window")
    tuning_scorer = None
    if config.tune:
        seeds = allocate_seeds(episodes, FIRST_TUNING_SEED, min(len(episodes), _MAX_TUNING_EPISODES))
        tuning_scorer = WindowScorer(simulator.record(seeds), simulator, config.draws, config.random_state)
    benchmark = ExplainerBenchmark(
        episodes, training, scorer, Checkpoints(None), window, config.ablations, tuning_scorer
    )

    # Behaviour identifies the agent and the environment: the recorded arrays, and the random controls.
    arrays = []
    for episode in (*episodes, *training):
        arrays += [episode.observations, episode.actions, episode.rewards]
    origin = dict(simulator.origin)
    settings = [version("whyrl"), origin, window, config.draws, config.tune, config.random_state]
    benchmark.checkpoints = Checkpoints(
        checkpoint_directory, settings, len(episodes), benchmark.random_effects, *arrays
    )
    return benchmark
