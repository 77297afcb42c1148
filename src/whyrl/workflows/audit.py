"""`audit`: find behaviour that the reward pays for and that does not reach the goal."""

from dataclasses import dataclass
from typing import Any, Unpack

from whyrl.core.episode import Episodes
from whyrl.core.errors import require_count
from whyrl.core.failure import create_failure_rule
from whyrl.envs.factory import EnvSource
from whyrl.repairs.reward_defects import Auditor, RewardDefect
from whyrl.results.audit import OTHER_RUN_TITLES, Audit
from whyrl.runners.rendering import VideoClip
from whyrl.runners.simulator import Simulator
from whyrl.workflows.options import RunOptions, require_known_keywords
from whyrl.workflows.replay import require_replay
from whyrl.workflows.sources import open_replay_simulator, require_agent

_DEFAULT_STEPS = 200_000


@dataclass(frozen=True)
class AuditConfig:
    """The settings of `audit`, which documents them."""

    fail: str | None = None
    steps: int | None = None
    random_state: int = 0

    def __post_init__(self) -> None:
        if self.steps is not None:
            require_count("steps", self.steps)
        require_count("random_state", self.random_state, minimum=0)


def audit(
    episodes: Episodes,
    agent: Any,
    env: EnvSource | None = None,
    *,
    fail: str | None = None,
    steps: int | None = None,
    random_state: int = 0,
    **options: Unpack[RunOptions],
) -> Audit:
    """Find defects of the reward: behaviour that it pays for and that does not reach the goal.

    Args:
        episodes: Episodes of `agent`, from `record` or `read_episodes`.
        agent: The agent, as `load_agent` takes it, or an open `Simulator`.
        env: The environment's id or factory. A bundled task has a default.
        fail: The failure rule that defines the goal, such as "not terminated". Default: the environment's.
        steps: The number of simulator steps to spend. Default: 200,000.
        random_state: The seed of whyrl's own random draws.
        **options: How the agent is loaded and simulated.

    Returns:
        The confirmed defects, each with an episode that shows it.
    """
    require_known_keywords(audit, options, RunOptions)
    config = AuditConfig(fail, steps, random_state)
    with open_replay_simulator(episodes, agent, env, **options) as simulator:
        return run_audit(episodes, simulator, config)


def run_audit(episodes: Episodes, simulator: Simulator | None, config: AuditConfig) -> Audit:
    """Run `audit` with a simulator that is already open."""
    simulator = require_agent(simulator, "audit")
    episodes = require_replay(episodes, simulator)
    rule = create_failure_rule(config.fail, episodes)

    auditor = Auditor(episodes, simulator, rule, config.steps or _DEFAULT_STEPS, config.random_state)
    defects = auditor.find_defects()

    notes = list(simulator.notes)
    if auditor.goal is None:
        notes.append('State the goal, as in --fail "not terminated".')
    elif not auditor.is_timeout_failure:
        notes.append("Lasting until the time limit is a success here, so loops and stalling are no flaws.")
    return Audit(
        episodes,
        defects,
        auditor.unconfirmed_kinds,
        [_create_defect_clips(defect, simulator) for defect in defects],
        auditor.goal,
        len(auditor.runs),
        config.random_state,
        notes,
        simulator.assumptions(),
    )


def _create_defect_clips(defect: RewardDefect, simulator: Simulator) -> list[VideoClip]:
    """Return a clip of the episode that shows `defect`, and one of the episode that it is compared with."""
    clips = [simulator.render_clip("The run", defect.run, defect.window)]
    if defect.other:
        clips.append(simulator.render_clip(OTHER_RUN_TITLES[defect.kind], defect.other, defect.window))
    return clips
