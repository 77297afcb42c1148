"""`demo`: explain a bundled agent, on seeds that include a failure."""

from collections.abc import Iterable
from typing import Unpack

from whyrl.core.errors import require_choice
from whyrl.results.study import Study
from whyrl.tasks import TASKS
from whyrl.workflows.explain import ExplainConfig, run_explain
from whyrl.workflows.options import SimulatorOptions, require_known_keywords
from whyrl.workflows.sources import open_simulator


def demo(
    task: str = "lunar-lander",
    *,
    seeds: int | Iterable[int] | None = None,
    fail: str | None = None,
    method: str | None = None,
    window: int | None = None,
    budget: int | None = None,
    fidelity: bool = False,
    risk: bool = True,
    random_state: int = 0,
    **options: Unpack[SimulatorOptions],
) -> Study:
    """Record and explain the agent of a bundled task.

    Args:
        task: The name of a bundled task.
        seeds: The reset seeds. Default: a few that include a failure.
        fail: As in `explain`.
        method: As in `explain`.
        window: As in `explain`.
        budget: As in `explain`. With the default seeds, a slow task has a lower default.
        fidelity: As in `explain`.
        risk: As in `explain`.
        random_state: As in `explain`.
        **options: How the agent is simulated.

    Returns:
        A finding for each episode.
    """
    require_known_keywords(demo, options, SimulatorOptions)
    require_choice("task", task, TASKS)
    seeds, budget = apply_demo_defaults(task, seeds, budget)
    config = ExplainConfig(fail, method, window, budget, fidelity, risk, random_state)
    with open_simulator(task, None, **options) as simulator:
        return run_explain(simulator.record(seeds), simulator, config)


def apply_demo_defaults(
    task: str, seeds: int | Iterable[int] | None, budget: int | None
) -> tuple[int | Iterable[int], int | None]:
    """Return `seeds` and `budget`. Without `seeds`, return those of `task`, and its budget by default."""
    if seeds is not None:
        return seeds, budget
    return TASKS[task].demo_seeds, TASKS[task].demo_budget if budget is None else budget
