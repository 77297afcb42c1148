"""`compare`: run two agents on the same seeds, and test the new one for a regression."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

from whyrl.core.episode import Episodes, Window
from whyrl.core.errors import InputError
from whyrl.core.failure import FailureRule
from whyrl.envs.factory import EnvSource
from whyrl.evaluation.pairing import Pairing, find_first_difference
from whyrl.results.comparison import TITLES, Comparison
from whyrl.runners.rendering import RENDERED_EPISODE_COUNT, VideoClip
from whyrl.runners.simulator import Simulator
from whyrl.tasks import TASKS
from whyrl.workflows.options import RunOptions, require_known_keywords
from whyrl.workflows.sources import Source, open_simulator

DEFAULT_SEEDS = range(200)
_FOCUS_STEPS = 5  # from the first difference, where a clip has the most frames


@dataclass(frozen=True)
class CompareConfig:
    """The settings of `compare`, which documents them."""

    fail: str | None = None
    max_drop: float = 0.0
    max_failure_rise: float = 0.0

    def __post_init__(self) -> None:
        for name in ("max_drop", "max_failure_rise"):
            if math.isnan(getattr(self, name)):  # every comparison with NaN is false, so nothing would fail
                raise InputError(f"`{name}` must be a number, got nan.")


def compare(
    old: Any,
    new: Any,
    env: EnvSource | None = None,
    seeds: Iterable[int] = DEFAULT_SEEDS,
    *,
    fail: str | None = None,
    max_drop: float = 0.0,
    max_failure_rise: float = 0.0,
    **options: Unpack[RunOptions],
) -> Comparison:
    """Run two agents on the same seeds, and test whether the new one has regressed.

    Args:
        old: The reference agent, as `load_agent` takes it.
        new: The agent that may have regressed.
        env: The environment's id or factory. A bundled task has a default.
        seeds: The reset seeds. Fewer than 5 cannot show a change.
        fail: The failure rule, such as "return < 0". Default: the environment's.
        max_drop: The largest decrease in mean return that is not a regression.
        max_failure_rise: The largest increase in the failure rate, from 0 to 1, that is not a regression.
        **options: How the agents are loaded and simulated. Each takes the options that apply to it.

    Returns:
        The paired comparison. Its `regressed` is true if a change beyond a threshold is significant.
    """
    require_known_keywords(compare, options, RunOptions)
    config = CompareConfig(fail, max_drop, max_failure_rise)
    seeds = list(seeds)
    options["lenient"] = True
    with (
        open_simulator(old, env, **options) as old_simulator,
        open_simulator(new, env, **options) as new_simulator,
    ):
        old_episodes = old_simulator.record(seeds)
        new_episodes = new_simulator.record(seeds)
        return run_compare(old_episodes, new_episodes, (old_simulator, new_simulator), config)


def run_compare(
    old: Episodes, new: Episodes, simulators: Sequence[Simulator | None], config: CompareConfig
) -> Comparison:
    """Run `compare` on recorded episodes.

    Args:
        old: The reference agent's episodes.
        new: The other agent's episodes, on the same seeds in any order.
        simulators: The simulator of each side, which is None for a log without an environment.
        config: The failure rule and the thresholds.
    """
    if (old.observation.shape, old.action.shape) != (new.observation.shape, new.action.shape):
        raise InputError(
            f"The old agent's observations and actions have shapes {old.observation.shape} and "
            f"{old.action.shape}, and the new agent's {new.observation.shape} and {new.action.shape}. "
            "Compare them in one environment."
        )
    rule = FailureRule(config.fail or old.failure or new.failure, old.observation)
    pairing = Pairing(old, _align_by_seed(new, old), rule)

    open_simulators = [simulator for simulator in simulators if simulator]
    assumptions = dict.fromkeys(line for simulator in open_simulators for line in simulator.assumptions())
    clips = (
        create_paired_clips(pairing, pairing.indices_by_change, open_simulators[0]) if open_simulators else {}
    )
    notes = dict.fromkeys(note for simulator in open_simulators for note in simulator.notes)
    return Comparison(
        pairing, clips, config.max_drop, config.max_failure_rise, list(notes), list(assumptions)
    )


def prepare_old_source(source: Source, new_name: str) -> Source:
    """Return `source` with settings that both sides can share, such as either bundled task's environment."""
    task_envs = [TASKS[name].env for name in (source.name, new_name) if name in TASKS]
    env = source.env or next(iter(task_envs), None)
    return replace(source, env=env, run_options={**source.run_options, "lenient": True})


def prepare_new_source(old_source: Source, new_name: str, old: Episodes) -> Source:
    """Return the source `new_name`, with the settings of `old_source` and the seeds of its episodes."""
    seeds = old_source.seeds or [episode.seed for episode in old if episode.seed is not None]
    return replace(old_source, name=new_name, seeds=seeds)


def create_paired_clips(
    pairing: Pairing, order: Sequence[int], simulator: Simulator
) -> dict[int, list[VideoClip]]:
    """Return, by index, a clip of the old and of the new episode for the first few pairs in `order`."""
    clips = {}
    for index in order[:RENDERED_EPISODE_COUNT]:
        pair = (pairing.old[index], pairing.new[index])
        step = find_first_difference(*pair)
        focus = None if step is None else Window(step, step + _FOCUS_STEPS)
        clips[index] = [
            simulator.render_clip(title, episode, focus) for title, episode in zip(TITLES, pair, strict=True)
        ]
    return clips


def _align_by_seed(new: Episodes, old: Episodes) -> Episodes:
    """Return `new` in the seed order of `old`."""
    new_by_seed = {episode.seed: episode for episode in new}
    has_same_seeds = None not in new_by_seed and new_by_seed.keys() == {episode.seed for episode in old}
    has_unique_seeds = len(old) == len(new) == len(new_by_seed)
    if not (has_same_seeds and has_unique_seeds):
        raise InputError(
            "Pairs need the same reset seeds on both sides, once each. Choose them with `seeds`."
        )
    return new.with_items(new_by_seed[episode.seed] for episode in old)
