"""Find out why a reinforcement-learning agent failed, and test it by experiment."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from whyrl.tasks import register_environments

if TYPE_CHECKING:
    from whyrl.core.episode import Episode as Episode
    from whyrl.core.episode import Episodes as Episodes
    from whyrl.core.errors import InputError as InputError
    from whyrl.envs.team import Team as Team
    from whyrl.evaluation.fidelity import fidelity as fidelity
    from whyrl.explainers import explainer as explainer
    from whyrl.explainers.airs import AIRS as AIRS
    from whyrl.explainers.effect import Effect as Effect
    from whyrl.explainers.exhaustive import Exhaustive as Exhaustive
    from whyrl.integrations.monitor import Monitor as Monitor
    from whyrl.io.episode_store import write_episodes as write_episodes
    from whyrl.io.readers import read_episodes as read_episodes
    from whyrl.policies.agent import Agent as Agent
    from whyrl.results.distillation import Distillation as Distillation
    from whyrl.results.result import Result as Result
    from whyrl.results.result import load_result as load_result
    from whyrl.results.study import Study as Study
    from whyrl.runners.simulator import Simulator as Simulator
    from whyrl.surrogates.bet import BET as BET
    from whyrl.surrogates.teacher import Teacher as Teacher
    from whyrl.workflows.audit import audit as audit
    from whyrl.workflows.benchmark import Bench as Bench
    from whyrl.workflows.benchmark import bench as bench
    from whyrl.workflows.benchmark_surrogates import SurrogateBench as SurrogateBench
    from whyrl.workflows.check import check as check
    from whyrl.workflows.compare import compare as compare
    from whyrl.workflows.demo import demo as demo
    from whyrl.workflows.distill import distill as distill
    from whyrl.workflows.explain import explain as explain
    from whyrl.workflows.record import record as record
    from whyrl.workflows.repair import repair as repair
    from whyrl.workflows.sources import load_agent as load_agent

# Each name is imported on first use, so that `import whyrl` is fast and needs no extra.
_MODULES_BY_NAME = {
    "Agent": "policies.agent",
    "AIRS": "explainers.airs",
    "audit": "workflows.audit",
    "Bench": "workflows.benchmark",
    "bench": "workflows.benchmark",
    "BET": "surrogates.bet",
    "check": "workflows.check",
    "compare": "workflows.compare",
    "demo": "workflows.demo",
    "distill": "workflows.distill",
    "Distillation": "results.distillation",
    "Effect": "explainers.effect",
    "Episode": "core.episode",
    "Episodes": "core.episode",
    "Exhaustive": "explainers.exhaustive",
    "explain": "workflows.explain",
    "explainer": "explainers",
    "fidelity": "evaluation.fidelity",
    "InputError": "core.errors",
    "load_agent": "workflows.sources",
    "load_result": "results.result",
    "Monitor": "integrations.monitor",
    "read_episodes": "io.readers",
    "record": "workflows.record",
    "repair": "workflows.repair",
    "Result": "results.result",
    "Simulator": "runners.simulator",
    "Study": "results.study",
    "SurrogateBench": "workflows.benchmark_surrogates",
    "Teacher": "surrogates.teacher",
    "Team": "envs.team",
    "write_episodes": "io.episode_store",
}
__all__ = list(_MODULES_BY_NAME)
__version__ = "0.1.0"
register_environments()


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'whyrl' has no attribute {name!r}")
    return getattr(import_module(f"whyrl.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
