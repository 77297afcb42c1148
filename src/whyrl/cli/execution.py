"""What the commands share: error handling, the output directory, the rollout cache and printing."""

import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from whyrl.cli.messages import replace_parameters_with_flags
from whyrl.core.errors import InputError
from whyrl.core.redaction import find_secrets, redact_argument, redact_text

if TYPE_CHECKING:
    from whyrl.core.episode import Episodes
    from whyrl.results.check import Check
    from whyrl.results.result import Result
    from whyrl.runners.simulator import Simulator
    from whyrl.workflows.sources import Source

_KEYWORD_ARGUMENT = re.compile(r"(?s)(?P<prefix>(?:--[\w-]+=)?\s*(?P<key>\w+)\s*=)(?P<value>.*)")


class CommandGroup(click.Group):
    """Converts InputError to one message and exit status 2, and an interrupt to exit status 130."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except InputError as error:
            click.echo(f"Error: {replace_parameters_with_flags(str(error))}", err=True)
            context.exit(2)
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            context.exit(130)  # click's own status, 1, means that a gate failed


@dataclass
class Run:
    """One run of a command that writes a report.

    Attributes:
        episodes: The source's episodes.
        simulator: The source's simulator, if it has one.
        directory: The output directory, which this run has locked.
        command_line: The command line that the report shows.
        output_paths: The paths that `save_result` wrote, by their label.
    """

    episodes: Episodes
    simulator: Simulator | None
    directory: Path
    command_line: str
    output_paths: dict[str, Path] = field(default_factory=dict)

    def save_result(self, result: Result) -> None:
        """Save `result`, then render its frames and save it again, so that a renderer's crash loses none."""
        self.output_paths["Report"] = result.save(self.directory, self.command_line)
        if self.simulator is None:
            return
        earlier_notes = self.simulator.notes
        if self.simulator.render_deferred():
            result.save(self.directory, self.command_line)
        for note in self.simulator.notes:
            if note not in earlier_notes:
                click.echo(note, err=True)

    def list_agent_files(self, names: Collection[str], kept_paths: Collection[Path] = ()) -> None:
        """Add to `output_paths` the files `names` that exist, except an earlier run's `kept_paths`."""
        from whyrl.io.files import AGENT_FILE

        for path in (self.directory / name for name in names):
            if path.exists() and path not in kept_paths:
                self.output_paths["Agent" if path.name == AGENT_FILE else "Archive"] = path


@contextmanager
def open_run(
    source: Source, directory: Path | None, default_seeds: Sequence[int], extra_files: Collection[str] = ()
) -> Iterator[Run]:
    """Lock the output directory, then read or record the source's episodes.

    Args:
        source: The command's source.
        directory: The output directory. None selects a new one.
        default_seeds: The seeds to record if `source` has none.
        extra_files: The names of the files that the result writes besides the report and the results.
    """
    from whyrl.io.output_directory import claim_output_directory
    from whyrl.workflows.sources import open_source

    command_line = _format_command_line(source)
    with claim_output_directory(directory, source.name, extra_files) as directory:
        for path in (directory / name for name in extra_files):
            aliases = {directory.resolve(), path.resolve(), path.with_suffix("").resolve()}
            if path.exists() and aliases & source.get_input_paths():
                raise InputError(f"That would overwrite the source, {path}. Choose another with -o.")
        with (
            redirect_output_to_stderr(),
            attach_rollout_cache(source, directory / ".journal") as cached_source,
            open_source(cached_source, default_seeds) as (episodes, simulator),
        ):
            if simulator:
                simulator.defer_rendering()
            yield Run(episodes, simulator, directory, command_line)


@contextmanager
def attach_rollout_cache(source: Source, path: Path) -> Iterator[Source]:
    """Yield `source` with a rollout cache at `path`, which is kept only if the block does not complete."""
    from whyrl.runners.cache import RolloutCache

    with closing(RolloutCache(path)) as cache:
        if cache.resumes:
            click.echo("Resuming an interrupted run.", err=True)
        yield replace(source, run_options={**source.run_options, "journal": cache})
        cache.discard()


@contextmanager
def redirect_output_to_stderr() -> Iterator[None]:
    """Send whatever an environment or agent prints, from Python or from C, to stderr."""
    sys.stdout.flush()
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)


def print_result(result: Result | Check, as_json: bool, output_paths: dict[str, Path]) -> None:
    """Print `result` as text or JSON, then each labelled output path. With JSON, those go to stderr."""
    from whyrl.reporting.frames import iterate_json_chunks

    if as_json:
        sys.stdout.writelines(iterate_json_chunks(result.to_json()))
    click.echo("" if as_json else str(result))
    for label, path in output_paths.items():
        click.echo(f"{label}: {path}", err=as_json)


def _format_command_line(source: Source) -> str:
    """Return the command line, without the credentials among the environment's arguments."""
    options = source.run_options
    secrets = find_secrets({**(options.get("env_args") or {}), **(options.get("reset_options") or {})})
    arguments = []
    for argument in sys.argv[1:]:
        if match := _KEYWORD_ARGUMENT.fullmatch(argument):
            argument = match["prefix"] + redact_argument(match["key"], match["value"])
        arguments.append(redact_text(argument, secrets))
    return shlex.join(["whyrl", *arguments])
