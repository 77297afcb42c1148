"""The command line: each command parses its options, calls its workflow and prints the result.

Workflows are imported when their command runs, so that --help is fast.
"""

from pathlib import Path
from typing import Any

import click

from whyrl.cli import options
from whyrl.cli.execution import (
    CommandGroup,
    attach_rollout_cache,
    open_run,
    print_result,
    redirect_output_to_stderr,
)
from whyrl.cli.options import add_options, create_config, create_seeds_option, create_source
from whyrl.core.errors import InputError
from whyrl.tasks import TASKS


@click.group(
    cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="whyrl")
def main() -> None:
    """Find out why a reinforcement-learning agent failed, and test it by experiment.

    SOURCE is an agent's file (Stable-Baselines3, ONNX, torch, or one that whyrl wrote), module:function
    (one observation in, one action out), a bundled task's name, or a log of episodes.
    """


@main.command()
@click.argument("task", type=click.Choice(list(TASKS)), default="lunar-lander")
@create_seeds_option("a few that include a failure")
@add_options(*options.TASK_SIMULATOR, *options.EXPLAIN, *options.OUTPUT)
@click.pass_context
def demo(
    context: click.Context, task: str, seeds: list[int] | None, budget: int | None, **values: Any
) -> None:
    """Explain the agent of a bundled task. The default is lunar-lander."""
    from whyrl.workflows.demo import apply_demo_defaults

    demo_seeds, budget = apply_demo_defaults(task, seeds, budget)
    context.invoke(explain, source=task, seeds=demo_seeds, budget=budget, **values)


@main.command()
@create_seeds_option("0-19")
@add_options(*options.SOURCE, options.FAIL, options.RANDOM_STATE, options.JSON)
def check(source: str, as_json: bool, **values: Any) -> None:
    """Run or read SOURCE, print every assumption about it, and test whether its episodes replay."""
    from whyrl.workflows.check import CheckConfig, run_check
    from whyrl.workflows.sources import open_source

    config = create_config(CheckConfig, values)
    with redirect_output_to_stderr(), open_source(create_source(source, values)) as (episodes, simulator):
        result = run_check(episodes, simulator, config)
    print_result(result, as_json, {})


@main.command()
@create_seeds_option("0-19")
@add_options(*options.SOURCE, *options.RECORD, options.JSON)
def record(source: str, path: Path, format: str, fail: str | None, as_json: bool, **values: Any) -> None:
    """Run SOURCE and save its episodes."""
    from whyrl.workflows.record import RecordConfig, resolve_output_path, run_record
    from whyrl.workflows.sources import open_source

    episode_source = create_source(source, values)
    path = resolve_output_path(path, format, episode_source)
    with (
        redirect_output_to_stderr(),
        attach_rollout_cache(episode_source, path.with_name(f".{path.name}.journal")) as cached_source,
        open_source(cached_source) as (episodes, simulator),
    ):
        result = run_record(episodes, simulator, RecordConfig(path, format, fail))
    print_result(result, as_json, {"Episodes": path})


@main.command()
@create_seeds_option("0-19")
@add_options(*options.SOURCE, *options.EXPLAIN, *options.OUTPUT)
def explain(source: str, output_directory: Path | None, as_json: bool, **values: Any) -> None:
    """Find why each episode failed, when, and what would have worked."""
    from whyrl.workflows.explain import ExplainConfig, run_explain
    from whyrl.workflows.sources import DEFAULT_SEEDS

    config = create_config(ExplainConfig, values)
    with open_run(create_source(source, values), output_directory, DEFAULT_SEEDS) as run:
        result = run_explain(run.episodes, run.simulator, config)
        run.save_result(result)
    print_result(result, as_json, run.output_paths)


@main.command()
@create_seeds_option("0-299")
@add_options(*options.SOURCE, *options.DISTILL, *options.OUTPUT)
def distill(source: str, output_directory: Path | None, as_json: bool, **values: Any) -> None:
    """Copy the policy into a BET, a small tree of prototype states, and show where it is error-prone."""
    from whyrl.results.distillation import Distillation
    from whyrl.workflows.distill import DEFAULT_SEEDS, DistillConfig, run_distill

    config = create_config(DistillConfig, values)
    episode_source = create_source(source, values)
    with open_run(episode_source, output_directory, DEFAULT_SEEDS, Distillation.extra_files) as run:
        result = run_distill(run.episodes, run.simulator, config)
        run.save_result(result)
        run.list_agent_files(result.extra_files)
    print_result(result, as_json, run.output_paths)


@main.command()
@create_seeds_option("0-199")
@add_options(*options.SOURCE, *options.REPAIR, *options.OUTPUT)
def repair(source: str, output_directory: Path | None, as_json: bool, **values: Any) -> None:
    """Patch or retrain the agent, and measure the gain on unseen seeds."""
    from whyrl.results.repair import RepairResult
    from whyrl.workflows.options import LoadOptions, select_options
    from whyrl.workflows.original_sources import store_original_source
    from whyrl.workflows.repair import DEFAULT_SEEDS, RepairConfig, run_repair

    config = create_config(RepairConfig, values)
    episode_source = create_source(source, values)
    with open_run(episode_source, output_directory, DEFAULT_SEEDS, RepairResult.extra_files) as run:
        result = run_repair(run.episodes, run.simulator, config)
        run.save_result(result)
        run.list_agent_files(result.extra_files, result.kept_files)
    print_result(result, as_json, run.output_paths)
    try:
        store_original_source(
            result.agent, episode_source.agent or source, select_options(values, LoadOptions)
        )
    except InputError as error:
        click.echo(f"Warning: to load this patch, name the patched agent with --original. {error}", err=True)


@main.command()
@create_seeds_option("0-19")
@add_options(*options.SOURCE, *options.AUDIT, *options.OUTPUT)
def audit(source: str, output_directory: Path | None, as_json: bool, **values: Any) -> None:
    """Find defects of the reward: behaviour that it pays for and that does not reach the goal."""
    from whyrl.workflows.audit import AuditConfig, run_audit
    from whyrl.workflows.sources import DEFAULT_SEEDS

    config = create_config(AuditConfig, values)
    with open_run(create_source(source, values), output_directory, DEFAULT_SEEDS) as run:
        result = run_audit(run.episodes, run.simulator, config)
        run.save_result(result)
    print_result(result, as_json, run.output_paths)


@main.command()
@click.argument("old")
@click.argument("new")
@create_seeds_option("0-199")
@add_options(*options.SIMULATOR, *options.LOG, *options.LOADER, *options.COMPARE, *options.OUTPUT)
def compare(old: str, new: str, output_directory: Path | None, as_json: bool, **values: Any) -> None:
    """Run two agents on the same seeds. The exit status is 1 if NEW has regressed."""
    from whyrl.workflows.compare import (
        DEFAULT_SEEDS,
        CompareConfig,
        prepare_new_source,
        prepare_old_source,
        run_compare,
    )
    from whyrl.workflows.sources import open_source

    config = create_config(CompareConfig, values)
    old_source = prepare_old_source(create_source(old, values), new)
    with open_run(old_source, output_directory, DEFAULT_SEEDS) as run:
        new_source = prepare_new_source(old_source, new, run.episodes)
        with open_source(new_source, DEFAULT_SEEDS) as (new_episodes, new_simulator):
            result = run_compare(run.episodes, new_episodes, (run.simulator, new_simulator), config)
        run.save_result(result)
    print_result(result, as_json, run.output_paths)
    click.get_current_context().exit(1 if result.regressed else 0)


@main.command()
@create_seeds_option("0-49, or 0-299 with --surrogates")
@add_options(*options.SOURCE, *options.BENCH, *options.OUTPUT)
def bench(source: str, surrogates: bool, output_directory: Path | None, as_json: bool, **values: Any) -> None:
    """Compare the explainers, or the surrogates, on one agent."""
    from whyrl.workflows import benchmark, benchmark_surrogates, distill

    config: benchmark.Bench | benchmark_surrogates.SurrogateBench
    if surrogates:
        config = create_config(benchmark_surrogates.SurrogateBench, values)
    else:
        config = create_config(benchmark.Bench, values)
    default_seeds = distill.DEFAULT_SEEDS if surrogates else benchmark.DEFAULT_SEEDS
    with open_run(create_source(source, values), output_directory, default_seeds) as run:
        result = config.run(run.episodes, run.simulator, run.directory / "checkpoints")
        run.save_result(result)
    print_result(result, as_json, run.output_paths)
