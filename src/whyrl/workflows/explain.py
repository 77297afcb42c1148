"""`explain`: find why each episode failed, by experiment where there is a simulator, and else from logs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Unpack

from whyrl.analysis.cause import Diagnosis
from whyrl.analysis.endings import describe_ending
from whyrl.analysis.failure_groups import group_failures
from whyrl.analysis.failure_model import fit_failure_model
from whyrl.analysis.finding import Finding
from whyrl.core.episode import Episode, Episodes
from whyrl.core.errors import InputError, ReplayError, require_count
from whyrl.core.failure import create_failure_rule
from whyrl.envs.factory import EnvSource
from whyrl.evaluation.fidelity import CEILING, fidelity
from whyrl.explainers import explainer, load_explainer_class
from whyrl.explainers.base import Explanation
from whyrl.results.study import Study
from whyrl.runners.simulator import Simulator
from whyrl.workflows import explain_details, explain_logs
from whyrl.workflows.explain_experiments import Experiments, require_budget
from whyrl.workflows.extras import require_explainer
from whyrl.workflows.options import RunOptions, require_known_keywords
from whyrl.workflows.replay import describe_divergence, needs_approximate_replay, replay_episodes
from whyrl.workflows.sources import get_agent_simulator, open_replay_simulator


@dataclass(frozen=True)
class ExplainConfig:
    """The settings of `explain`, which documents them."""

    fail: str | None = None
    method: str | None = None
    window: int | None = None
    budget: int | None = None
    fidelity: bool = False
    risk: bool = True
    random_state: int = 0

    def __post_init__(self) -> None:
        require_count("random_state", self.random_state, minimum=0)
        for name in ("window", "budget"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.method is not None:
            require_explainer(self.method)


def explain(
    episodes: Episodes,
    agent: Any = None,
    env: EnvSource | None = None,
    *,
    fail: str | None = None,
    method: str | None = None,
    window: int | None = None,
    budget: int | None = None,
    fidelity: bool = False,
    risk: bool = True,
    random_state: int = 0,
    **options: Unpack[RunOptions],
) -> Study:
    """Find why each episode failed, when, and what would have worked.

    With the environment, each answer is tested by experiment. Without it, answers are learned from the
    episodes, and are marked as unverified.

    Args:
        episodes: The episodes, from `record` or `read_episodes`.
        agent: The agent that produced them, as `load_agent` takes it, or an open `Simulator`.
        env: The environment's id or factory. A bundled task has a default.
        fail: The failure rule, such as "return < 0". Default: the environment's.
        method: The explainer that ranks steps. Default: "effect" with a simulator, and "logs" without.
        window: The number of steps in a critical window. Default: 5% of each episode.
        budget: The total number of simulator branches (reruns of an episode), replay checks included.
            Default: what each experiment needs.
        fidelity: Whether to score the explainer against its controls too, outside the budget.
        risk: Whether to measure risk, the probability that observation noise changes the agent's action.
        random_state: The seed of whyrl's own random draws.
        **options: How the agent is loaded and simulated.

    Returns:
        A finding for each episode.
    """
    require_known_keywords(explain, options, RunOptions)
    config = ExplainConfig(fail, method, window, budget, fidelity, risk, random_state)
    with open_replay_simulator(episodes, agent, env, **options) as simulator:
        return run_explain(episodes, simulator, config)


def run_explain(episodes: Episodes, simulator: Simulator | None, config: ExplainConfig) -> Study:
    """Run `explain` with a simulator that is already open, or with none."""
    config = replace(config, window=config.window or (simulator or episodes).origin.get("window"))
    if simulator is None:
        if config.fidelity:
            raise InputError("`fidelity` runs experiments. Set `agent` and `env`.")
        return _add_findings(_create_study(episodes, None, [], config), None, None, None, config)

    require_budget(config.budget, len(episodes))
    initial_branches = simulator.branches
    initial_steps = simulator.steps
    # Only the agent that produced the episodes can record more from the same distribution.
    training_simulator = None if needs_approximate_replay(episodes, simulator) else simulator
    episodes, replays, replay_notes = replay_episodes(episodes, simulator)
    if "env_family" in simulator.origin:  # episodes saved by 0.1.0 or by other programs lack it
        episodes = replace(episodes, origin={**episodes.origin, "env_family": simulator.origin["env_family"]})
    study = _create_study(episodes, simulator, replay_notes, config)
    experiments = _create_experiments(study, replays or [], simulator, config)

    # A branch can show a divergence that the first replay did not. Its episode then moves to the logs.
    differences: list[str] = []
    while True:
        try:
            study = _add_findings(study, experiments, simulator, training_simulator, config)
            break
        except ReplayError as error:
            if experiments is None:
                raise
            previous_count = len(experiments.episodes)
            experiments = experiments.exclude_diverged(error)
            remaining_count = len(experiments.episodes) if experiments else 0
            differences += [str(error)] * (previous_count - remaining_count)
    study = replace(
        study,
        branches=simulator.branches - initial_branches,
        simulator_steps=simulator.steps - initial_steps,
        notes=(*study.notes, *describe_divergence(differences, episodes, simulator)),
    )

    if experiments:
        study = explain_details.add_clips(study, simulator)
        if config.fidelity:
            study = _add_fidelity(study, experiments.episodes, simulator, config)
    return replace(study, notes=(*study.notes, *simulator.notes))


def _create_study(
    episodes: Episodes, simulator: Simulator | None, replay_notes: Sequence[str], config: ExplainConfig
) -> Study:
    """Return a study that has its failure rule and failure groups, and no findings yet."""
    rule = create_failure_rule(config.fail, episodes)
    ending_kinds = {
        episode: describe_ending(episode, episodes).kind for episode in episodes if rule(episode.ending)
    }
    return Study(
        episodes,
        rule,
        config.method or "effect",
        config.random_state,
        budget=config.budget,
        groups=group_failures(episodes, ending_kinds, config.random_state),
        is_open_loop=simulator is not None and not simulator.has_agent,
        notes=(*episodes.origin.get("notes", ()), *replay_notes),
        assumptions=(*episodes.origin.get("reading", ()), *(simulator.assumptions() if simulator else ())),
    )


def _create_experiments(
    study: Study, replays: Sequence[bool], simulator: Simulator, config: ExplainConfig
) -> Experiments | None:
    """Return the experiments on the episodes that replay, or None if none does."""
    if not any(replays):
        return None
    replayed = study.episodes.with_items(compress(study.episodes, replays))
    budget = config.budget
    if budget is not None:
        budget -= len(study.episodes) - len(replayed)  # each failed replay check was a branch
    return Experiments(replayed, simulator, study.rule, budget, config.random_state)


def _add_findings(
    study: Study,
    experiments: Experiments | None,
    simulator: Simulator | None,
    training_simulator: Simulator | None,
    config: ExplainConfig,
) -> Study:
    """Add a finding for each episode: from `experiments` where they include it, and else from the logs."""
    if simulator and experiments:
        study = _add_verified_findings(study, experiments, simulator, config)
    if len(study.findings) < len(study.episodes):
        # With a simulator, these episodes did not replay, so a method that branches cannot explain them.
        method = None if simulator and explainer(study.method).verifies else config.method
        study = _add_log_findings(study, training_simulator, replace(config, method=method))
    agent_simulator = get_agent_simulator(simulator)
    if config.risk:
        study = explain_details.add_risk(study, agent_simulator)
        if experiments:
            study = replace(study, findings=experiments.confirm_hazards(study.findings))
    study = explain_details.add_feature_changes(study)
    return explain_details.add_attributions(study, agent_simulator)


def _add_verified_findings(
    study: Study, experiments: Experiments, simulator: Simulator, config: ExplainConfig
) -> Study:
    """Add a verified finding for each episode of `experiments`."""
    replayed = experiments.episodes
    diagnoses = experiments.diagnose_failures(study.groups)
    search_budget = experiments.allocate_search(reserves_hazards=config.risk)
    settings: dict[str, Any] = {"window": config.window, "random_state": config.random_state}
    spent_branches = 0  # only an explainer that accepts a budget is held to it
    if load_explainer_class(study.method).accepts_budget:
        initial_branches = simulator.branches
        method = explainer(study.method, budget=search_budget, **settings)
        explanations = method.explain(replayed, simulator)
        spent_branches = simulator.branches - initial_branches
    elif (method := explainer(study.method, **settings)).verifies:
        explanations = method.explain(replayed, simulator)
    else:
        agent_simulator = get_agent_simulator(simulator)
        training = explain_logs.extend_for_training(study.episodes, agent_simulator)
        ranking = explain_logs.rank_steps(
            replayed, training, agent_simulator, study.rule, method=config.method, **settings
        )
        explanations = ranking.explanations
        study = replace(study, method=ranking.method, fit=ranking.fit, notes=(*study.notes, *ranking.notes))

    findings = _create_findings(study, replayed, explanations, diagnoses)
    findings = [replace(finding, verified=True) for finding in findings]
    findings = experiments.confirm_sensitivity(findings, spent_branches)
    if study.rule.expression is None:
        findings = experiments.improve_returns(findings)
    return replace(study, findings=findings)


def _add_log_findings(study: Study, simulator: Simulator | None, config: ExplainConfig) -> Study:
    """Add an unverified finding for each episode that has none. `simulator` records more to learn from."""
    episodes = study.episodes
    rule = study.rule
    training = explain_logs.extend_for_training(episodes, simulator)
    ranking = explain_logs.rank_steps(
        episodes,
        training,
        simulator,
        rule,
        method=config.method,
        window=config.window,
        random_state=config.random_state,
        is_optional=bool(study.findings),
    )
    verified_findings = {finding.episode: finding for finding in study.findings}
    failures = [episode for episode in episodes if episode not in verified_findings and rule(episode.ending)]

    notes = list(ranking.notes)
    model = None
    if failures:
        labels = [rule(episode.ending) for episode in training]
        model = fit_failure_model(training, labels, config.random_state)
        notes.append(explain_logs.describe_failure_model(model))
    if ranking.weakness:
        subject = "unverified window" if verified_findings else "window"
        notes.append(f"{ranking.weakness}. No {subject} is marked critical.")

    diagnoses = explain_logs.predict_failures(failures, model)
    findings = []
    for finding in _create_findings(study, episodes, ranking.explanations, diagnoses):
        if finding.episode in verified_findings:
            findings.append(verified_findings[finding.episode])
        else:
            critical = None if ranking.weakness else finding.explanation.critical
            findings.append(replace(finding, critical=critical))
    return replace(
        study,
        findings=findings,
        method=study.method if verified_findings else ranking.method,
        logs_method=ranking.method,
        fit=ranking.fit,
        failure_model=model,
        notes=(*study.notes, *notes),
    )


def _create_findings(
    study: Study,
    episodes: Episodes,
    explanations: Sequence[Explanation],
    diagnoses: Mapping[Episode, Diagnosis],
) -> list[Finding]:
    """Return an unverified finding for each episode, from its explanation and any diagnosis."""
    return [
        Finding(
            episode,
            study.rule(episode.ending),
            describe_ending(episode, episodes, study.rule),
            explanation,
            diagnosis=diagnoses.get(episode, Diagnosis()),
        )
        for episode, explanation in zip(episodes, explanations, strict=True)
    ]


def _add_fidelity(study: Study, replayed: Episodes, simulator: Simulator, config: ExplainConfig) -> Study:
    """Score the explainer's own windows, whether or not there were branches left to confirm them."""
    name = CEILING if load_explainer_class(study.method).is_ceiling else study.method
    windows = {name: [finding.explanation.critical for finding in study.findings if finding.verified]}
    rows = fidelity(replayed, windows, simulator, window=config.window, random_state=config.random_state)
    return replace(study, fidelity=rows)
