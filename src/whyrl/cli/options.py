"""The options of the commands, each defined once, and their conversion to the workflows' typed settings."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from whyrl.cli.parsers import parse_columns, parse_keywords, parse_seeds

if TYPE_CHECKING:
    from whyrl.workflows.sources import Source

#: A decorator that adds a parameter to a command.
type Option = Callable[[Any], Any]

_READ_OPTION_NAMES = ("columns", "split", "autoreset", "row_order", "decimal")


def add_options(*options: Option) -> Option:
    """Return a decorator that adds `options` to a command, in this order."""

    def apply_options(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


def create_config[Config](config_type: type[Config], values: Mapping[str, Any]) -> Config:
    """Return the dataclass `config_type`, with each field that is among the parsed option `values`."""
    field_names = {field.name for field in fields(config_type)}  # type: ignore[arg-type]
    return config_type(**{name: value for name, value in values.items() if name in field_names})


def create_source(name: str, values: Mapping[str, Any]) -> Source:
    """Return the source `name`, with the parsed option `values` that say how to read or run it."""
    from whyrl.workflows.options import RunOptions, select_options
    from whyrl.workflows.sources import Source

    return Source(
        name,
        agent=values.get("agent"),
        env=values["env"],
        seeds=values["seeds"],
        read_options={option_name: values[option_name] for option_name in _READ_OPTION_NAMES},
        run_options=select_options(values, RunOptions),
    )


def create_seeds_option(default_text: str) -> Option:
    """Return --seeds. Its help gives `default_text`, and its workflow applies that default."""
    help_text = f"Reset seeds, one episode each, as in 17, 0-39 or 3,8,20-29. Default: {default_text}."
    return click.option("--seeds", callback=parse_seeds, metavar="SEEDS", help=help_text)


def _create_count_option(flag: str, help_text: str, default: int | None = None, metavar: str = "N") -> Option:
    if default is not None:
        help_text += f" Default: {default:,}."
    return click.option(flag, type=click.IntRange(min=1), metavar=metavar, default=default, help=help_text)


FAIL = click.option(
    "--fail", metavar="EXPR", help='The failure rule, such as "return < 0". Default: the environment\'s.'
)
RANDOM_STATE = click.option(
    "--random-state",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    metavar="N",
    help="The seed of whyrl's own random draws. Default: 0.",
)
JSON = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
OUTPUT = (
    click.option(
        "-o",
        "--output",
        "output_directory",
        type=Path,
        metavar="DIR",
        help="The directory for the report and the results. Default: a new one in whyrl-results.",
    ),
    JSON,
)
_WINDOW = _create_count_option(
    "--window", "The number of steps in a critical window. Default: 5% of the episode.", metavar="STEPS"
)

#: The simulator's options that also apply to a bundled task.
TASK_SIMULATOR = (
    click.option(
        "--env-arg",
        "env_args",
        multiple=True,
        callback=parse_keywords,
        metavar="KEY=VALUE",
        help="A keyword argument for the environment's constructor. Can be repeated.",
    ),
    click.option(
        "--reset-option",
        "reset_options",
        multiple=True,
        callback=parse_keywords,
        metavar="KEY=VALUE",
        help="An entry of the options that are passed to every reset. Can be repeated.",
    ),
    _create_count_option(
        "--max-steps", "The step limit of an episode. Default: the environment's limit, or 10,000."
    ),
    _create_count_option("--workers", "The number of worker processes. Default: one per CPU core."),
)
SIMULATOR = (
    click.option(
        "--env",
        metavar="ID|module:factory",
        help="The environment: a Gymnasium id, or a function or class that creates it.",
    ),
    *TASK_SIMULATOR,
    click.option("--ray", metavar="ADDRESS", help="The address of a running Ray cluster to simulate on."),
    click.option(
        "--hang-timeout",
        type=click.IntRange(min=0),
        default=60,
        metavar="SECONDS",
        help="Stop if a simulation makes no progress for this long. 0 disables the timeout. Default: 60.",
    ),
)
LOG = (
    click.option(
        "--column",
        "columns",
        multiple=True,
        callback=parse_columns,
        metavar="ROLE=NAME",
        help="For a log: the columns that have a role, as in observation=x,y,sensor_*. Can be repeated.",
    ),
    click.option(
        "--split",
        metavar="STEPS|PERIOD",
        help="For a log of one continuing run: the length of each episode, as in 500, 30min or 1d.",
    ),
    click.option(
        "--autoreset",
        type=click.Choice(["next-step", "same-step", "disabled"]),
        help="For a vector environment's log: its autoreset mode, if the log does not determine it.",
    ),
    click.option(
        "--row-order",
        type=click.Choice(["oldest-first", "newest-first", "interleaved"]),
        help="For a log: the order of its rows, if no column gives it.",
    ),
    click.option(
        "--decimal",
        type=click.Choice(["point", "comma"]),
        help="For a CSV log: its decimal mark, if a number such as 1,250 is ambiguous.",
    ),
)
LOADER = (
    click.option(
        "--normalize",
        metavar="PATH|none",
        help="Observation statistics: an archive's VecNormalize file, or an .npz for a file of weights.",
    ),
    click.option(
        "--activation",
        metavar="NAME",
        help="For a file of weights: the hidden activation, such as relu or tanh, or HIDDEN,OUTPUT.",
    ),
    click.option(
        "--layers", metavar="A,B", help="For a file of weights: the names or prefixes of the policy's layers."
    ),
    click.option(
        "--agent-config",
        metavar="PATH|none",
        help="An rsl_rl, rl_games or skrl training configuration. Default: the one beside the checkpoint.",
    ),
    _create_count_option(
        "--frame-stack", "The number of recent observations that the agent takes as one input."
    ),
    click.option(
        "--stochastic", is_flag=True, help="Sample actions from the distribution of a PPO or A2C policy."
    ),
    click.option(
        "--original",
        metavar="SOURCE",
        help="For a patch whose file does not contain the patched agent: that agent.",
    ),
    click.option(
        "--action-output", metavar="NAME", help="For an exported model: the output that holds the action."
    ),
    click.option(
        "--action-scale",
        type=click.Choice(["clip", "rescale", "tanh"]),
        help="For an exported model: clip its output to the action bounds, rescale [-1, 1] to them, "
        "or apply tanh and then rescale.",
    ),
)
SOURCE = (
    click.argument("source"),
    click.option("--agent", metavar="SOURCE", help="For a log: the agent that produced it."),
    *SIMULATOR,
    *LOG,
    *LOADER,
)

RECORD = (
    FAIL,
    RANDOM_STATE,
    click.option(
        "--format",
        type=click.Choice(["whyrl", "minari"]),
        default="whyrl",
        help="The output format: whyrl's Parquet file, or a Minari data set. Default: whyrl.",
    ),
    click.option(
        "-o",
        "--output",
        "path",
        type=Path,
        required=True,
        metavar="PATH",
        help="Where to write the episodes.",
    ),
)
EXPLAIN = (
    FAIL,
    click.option(
        "--method",
        metavar="NAME",
        help="The explainer that ranks steps: effect, airs, or any other that bench lists. "
        "Default: effect with an environment, and logs without.",
    ),
    _WINDOW,
    _create_count_option(
        "--budget",
        "The total number of simulator branches (reruns of an episode). "
        "Default: 15 per episode, and up to 1,300 per failure.",
    ),
    click.option(
        "--fidelity",
        is_flag=True,
        help="Also score the explainer against controls and exhaustive search, which is slow.",
    ),
    click.option(
        "--risk/--no-risk",
        default=True,
        help="Measure risk, the probability that observation noise changes the action. Default: on.",
    ),
    RANDOM_STATE,
)
DISTILL = (
    click.option(
        "--method",
        metavar="NAME",
        help="bet refines the bones by gradient descent, and bet-paper only clusters. Default: bet.",
    ),
    _create_count_option("--max-bones", "The maximum number of bones (prototype states).", 256),
    _create_count_option(
        "--action-bins", "The number of classes that continuous actions are grouped into.", 32
    ),
    click.option(
        "--baselines/--no-baselines",
        default=True,
        help="Fit the other surrogates too, for comparison. Default: on.",
    ),
    RANDOM_STATE,
)
REPAIR = (
    FAIL,
    click.option(
        "--method",
        metavar="NAME",
        help="patch adds rules that override actions, and retrain fine-tunes the network. "
        "Default: retrain a dense network on continuous states, and otherwise patch.",
    ),
    _create_count_option(
        "--steps",
        "The number of simulator steps to spend. "
        "Default: 6,000,000 to patch, and 2,000,000 to retrain (1,000,000 for DQN).",
    ),
    click.option(
        "--restarts",
        type=click.Choice(["critical", "random", "none"]),
        default="critical",
        help="The states that a fifth of the retraining episodes start in. Default: critical.",
    ),
    RANDOM_STATE,
)
AUDIT = (
    FAIL,
    _create_count_option("--steps", "The number of simulator steps to spend. Default: 200,000."),
    RANDOM_STATE,
)
COMPARE = (
    FAIL,
    click.option(
        "--max-drop",
        type=click.FloatRange(0),
        default=0.0,
        metavar="X",
        help="The largest decrease in mean return that is not a regression. Default: 0.",
    ),
    click.option(
        "--max-failure-rise",
        type=click.FloatRange(0, 1),
        default=0.0,
        metavar="X",
        help="The largest increase in the failure rate, from 0 to 1, that is not a regression. Default: 0.",
    ),
    RANDOM_STATE,
)
BENCH = (
    click.option(
        "--method",
        "methods",
        multiple=True,
        metavar="NAME",
        help="An explainer to compare. Can be repeated. Default: all.",
    ),
    _create_count_option("--runs", "The number of runs of each method, to measure its stability.", 3),
    _create_count_option(
        "--fit-episodes", "The number of episodes, on other seeds, that learned methods are fitted on.", 1000
    ),
    _create_count_option("--draws", "The number of random action sequences that score each window.", 8),
    _WINDOW,
    click.option("--ablations", is_flag=True, help="Also vary the step filter and the window length."),
    click.option(
        "--tune/--no-tune",
        default=True,
        help="Select each learned method's settings on separate episodes. Default: on.",
    ),
    click.option(
        "--surrogates", is_flag=True, help="Compare BET and its baselines instead of the explainers."
    ),
    FAIL,
    RANDOM_STATE,
)
