"""`distill`: fit a BET copy of the agent, and score it on unseen episodes beside the baselines."""

import math
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from whyrl.core.episode import Episodes
from whyrl.core.errors import InputError, require_choice, require_count
from whyrl.core.progress import show_progress
from whyrl.core.seed_allocation import FIRST_DAGGER_SEED, FIRST_EVALUATION_SEED, allocate_seeds
from whyrl.envs.factory import EnvSource
from whyrl.evaluation import agreement
from whyrl.results.distillation import Distillation, Moment
from whyrl.runners.simulator import Simulator
from whyrl.surrogates.baselines import BASELINES, VIPER, DAgger
from whyrl.surrogates.bet import BET
from whyrl.surrogates.episode_risk import locate_bones
from whyrl.surrogates.surrogate import Surrogate, require_features
from whyrl.surrogates.teacher import Teacher, collect_decisions, drop_ignored_masks, split_by_member
from whyrl.workflows.distill_dataset import DistillationDataset
from whyrl.workflows.extras import require_extra
from whyrl.workflows.options import RunOptions, require_known_keywords
from whyrl.workflows.sources import get_agent_simulator, open_replay_simulator

#: The name in the results of each value of `method`.
METHODS = {"bet": "BET", "bet-paper": "BET as in the paper"}
DEFAULT_SEEDS = range(300)
MIN_EPISODES = 3
_TEST_FRACTION = 0.2
_VALIDATION_FRACTION = 0.1
_MAX_EXTRA_LABELS = 100_000
_EXTRA_LABELS_PER_STEP = 20
_EVALUATION_EPISODES = 200
_MAX_DAGGER_EPISODES = 500
_MAX_RISKY_STEPS = 8
_MAX_RENDERED_BONES = 12

# The small BET, which fits in seconds.
_SMALL_MAX_BONES = 64
_SMALL_MAX_STEPS = 50_000
_SMALL_MAX_EXTRA_LABELS = 30_000
_SMALL_EXTRA_LABELS_PER_STEP = 40
_SMALL_ACTION_BINS = 9


@dataclass(frozen=True)
class DistillConfig:
    """The settings of `distill`, which documents them."""

    method: str | None = None
    max_bones: int = 256
    action_bins: int = 32
    baselines: bool = True
    random_state: int = 0

    def __post_init__(self) -> None:
        require_choice("method", self.method or "bet", METHODS)
        require_count("random_state", self.random_state, minimum=0)
        require_extra("torch", "distill")


def distill(
    episodes: Episodes,
    agent: Any = None,
    env: EnvSource | None = None,
    *,
    method: str | None = None,
    max_bones: int = 256,
    action_bins: int = 32,
    baselines: bool = True,
    random_state: int = 0,
    **options: Unpack[RunOptions],
) -> Distillation:
    """Copy the policy into a BET, a small tree of prototype states ("bones"). It needs the torch extra.

    With the agent and the environment, the agent labels additional states, and the copy is run as a policy.

    Args:
        episodes: At least 3 episodes to learn from, from `record` or `read_episodes`.
        agent: The agent that produced them, as `load_agent` takes it, or an open `Simulator`.
        env: The environment's id or factory. A bundled task has a default.
        method: "bet" (the default) refines the bones by gradient descent. "bet-paper" only clusters.
        max_bones: The maximum number of bones.
        action_bins: The number of classes that actions are grouped into, unless they are one discrete choice.
        baselines: Whether to fit the other surrogates too, for comparison.
        random_state: The seed of whyrl's own random draws.
        **options: How the agent is loaded and simulated.

    Returns:
        The copy (`bet`), its agreement with the agent on test episodes, and its riskiest steps.
    """
    require_known_keywords(distill, options, RunOptions)
    config = DistillConfig(method, max_bones, action_bins, baselines, random_state)
    with open_replay_simulator(episodes, agent, env, **options) as simulator:
        return run_distill(episodes, simulator, config)


def run_distill(episodes: Episodes, simulator: Simulator | None, config: DistillConfig) -> Distillation:
    """Run `distill` with a simulator that is already open, or with none."""
    simulator = get_agent_simulator(simulator)
    dataset, test_episodes = prepare_dataset(episodes, simulator, config)

    surrogates = create_surrogates(dataset, config)
    with show_progress("Fitting surrogates", len(surrogates), "models") as progress:
        for surrogate in surrogates.values():
            dataset.fit_surrogate(surrogate)
            progress.update()
    bet = surrogates[METHODS[config.method or "bet"]]
    assert isinstance(bet, BET)

    pairing = None
    if simulator:
        seeds = allocate_evaluation_seeds(episodes)
        pairing = agreement.run_beside_agent(bet, simulator, seeds, episodes.failure)
        bet.env_setup = simulator.agent.env_setup  # after that run, whose environment has the wrappers

    scores = [agreement.measure_agreement(name, model, test_episodes) for name, model in surrogates.items()]
    return Distillation(
        bet,
        dataset.training,
        test_episodes,
        scores,
        pairing=pairing,
        returns=agreement.summarize_returns(pairing) if pairing else None,
        verdict=agreement.classify_copy(pairing),
        moments=_find_riskiest_steps(bet, test_episodes, dataset.teacher),
        portraits=_render_bones(bet, dataset.training, episodes, simulator),
        extra_labels=len(dataset.extra.actions) if dataset.extra else 0,
        random_state=config.random_state,
        notes=[*episodes.origin.get("notes", ()), *dataset.notes, *(simulator.notes if simulator else ())],
        assumptions=simulator.assumptions() if simulator else episodes.origin.get("reading", ()),
    )


def prepare_dataset(
    episodes: Episodes, simulator: Simulator | None, config: DistillConfig
) -> tuple[DistillationDataset, Episodes]:
    """Return the data to fit on, and the test episodes, on which nothing is fitted or selected."""
    if len(episodes) < MIN_EPISODES:
        raise InputError(
            f"Distilling needs at least {MIN_EPISODES} episodes, got {len(episodes)}. Record more."
        )
    if simulator and simulator.observation.shape != episodes.observation.shape:
        raise InputError(
            f"The environment's observations have shape {simulator.observation.shape}, and the episodes' "
            f"{episodes.observation.shape}. Set `env` to the environment that they came from."
        )
    episodes = drop_ignored_masks(episodes)
    test, validation, training = _split_episodes(episodes, config.random_state)
    require_features(training.observation.size)

    step_count = sum(episode.length for episode in training)
    label_count = min(_MAX_EXTRA_LABELS, _EXTRA_LABELS_PER_STEP * step_count)
    dataset = DistillationDataset(training, validation, simulator, label_count, config.random_state)
    student = BET(
        max_bones=_SMALL_MAX_BONES,
        steps=min(3000, label_count // 10),
        action_bins=_get_action_bins(training, config.action_bins),
        random_state=config.random_state,
    )
    dagger_count = min(round(1.4 * len(episodes)), _MAX_DAGGER_EPISODES)
    dataset.add_dagger_labels(student, allocate_seeds(episodes, FIRST_DAGGER_SEED, dagger_count))
    return dataset, test


def create_surrogates(dataset: DistillationDataset, config: DistillConfig) -> dict[str, Surrogate]:
    """Return the unfitted surrogates by name, the BET of `config.method` first.

    A baseline that the agent cannot support is left out, with a note in `dataset.notes`.
    """
    settings: dict[str, Any] = {
        "action_bins": _get_action_bins(dataset.training, config.action_bins),
        "random_state": config.random_state,
    }
    selected_method = config.method or "bet"
    methods = [selected_method]
    if config.baselines:
        methods += [method for method in METHODS if method != selected_method]
    surrogates: dict[str, Surrogate] = {
        METHODS[method]: BET(refine=method == "bet", max_bones=config.max_bones, **settings)
        for method in methods
    }
    if not config.baselines:
        return surrogates

    excluded_types: list[type[Surrogate]] = []
    if dataset.teacher is None:
        excluded_types = [DAgger, VIPER]
        dataset.notes.append("DAgger and VIPER are left out: they need an agent to ask.")
    elif dataset.teacher.get_value_gaps(dataset.recorded.states[:1]) is None:
        excluded_types = [VIPER]
        dataset.notes.append("VIPER is left out: the agent gives no action values.")
    for baseline_type in BASELINES:
        if baseline_type not in excluded_types:
            surrogates[baseline_type.__name__] = baseline_type(**settings)
    return surrogates


def allocate_evaluation_seeds(episodes: Episodes) -> list[int]:
    """Return the seeds on which a surrogate that was fitted on `episodes` is run as the policy."""
    return allocate_seeds(episodes, FIRST_EVALUATION_SEED, _EVALUATION_EPISODES)


def fit_small_bet(
    episodes: Episodes, simulator: Simulator | None, random_state: int
) -> tuple[BET, list[str]]:
    """Return a small BET that fits in seconds, for the risk in `explain`, and the notes on it."""
    episodes = split_by_member(drop_ignored_masks(episodes))
    require_features(episodes.observation.size)
    step_count = sum(episode.length for episode in episodes)
    sample = episodes[:: math.ceil(step_count / _SMALL_MAX_STEPS)]
    label_count = min(_SMALL_MAX_EXTRA_LABELS, _SMALL_EXTRA_LABELS_PER_STEP * step_count)
    dataset = DistillationDataset(sample, None, simulator, label_count, random_state)
    action_bins = _get_action_bins(episodes, _SMALL_ACTION_BINS)
    bet = BET(max_bones=_SMALL_MAX_BONES, action_bins=action_bins, random_state=random_state)
    return dataset.fit_surrogate(bet), dataset.notes


def _split_episodes(episodes: Episodes, random_state: int) -> list[Episodes]:
    """Return random test, validation and training episodes. A team's are split by member."""
    order = np.random.default_rng(random_state).permutation(len(episodes))
    test_count = max(1, round(_TEST_FRACTION * len(episodes)))
    validation_count = max(1, round(_VALIDATION_FRACTION * len(episodes)))
    return [
        split_by_member(episodes.with_items(episodes[index] for index in np.sort(indices)))
        for indices in np.split(order, [test_count, test_count + validation_count])
    ]


def _get_action_bins(episodes: Episodes, bin_count: int) -> int | None:
    return None if episodes.action.is_choice else bin_count


def _render_bones(
    bet: BET, training: Episodes, episodes: Episodes, simulator: Simulator | None
) -> list[dict[int, bytes]]:
    """Return a frame for each of the bones that cover the most decisions, or no frame without a simulator.

    `training` has one episode per team member, so frames come from the team's episode in `episodes`.
    """
    locations = sorted(locate_bones(bet, training), key=lambda location: -location[0].share)
    episodes_by_id = {episode.id: episode for episode in episodes}
    return [
        simulator.render_episode(episodes_by_id[episode.id], [step]) if simulator else {}
        for _, episode, step in locations[:_MAX_RENDERED_BONES]
    ]


def _find_riskiest_steps(bet: BET, episodes: Episodes, teacher: Teacher | None) -> list[Moment]:
    """Return the highest of the episodes' risk peaks, each with a perturbation that changes its action."""
    peaks_by_state = {}  # episodes can share a state
    for index, episode in enumerate(episodes):
        decisions = collect_decisions(episodes[index : index + 1])
        risk, alternative_actions, _ = bet.confusion(decisions.states, decisions.masks, decisions.actions)
        step = int(risk.argmax())
        moment = Moment(episode, step, float(risk[step]), alternative_actions[step], None)
        peaks_by_state[decisions.states[step].tobytes()] = (moment, decisions.take([step]))
    peaks = sorted(peaks_by_state.values(), key=lambda peak: -peak[0].risk)
    return [
        moment._replace(perturbation=bet.perturb(decision.states, decision.masks, teacher)[0])
        for moment, decision in peaks[:_MAX_RISKY_STEPS]
    ]
