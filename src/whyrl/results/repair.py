"""The result of `repair`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from whyrl.core.errors import InputError
from whyrl.evaluation.pairing import Pairing
from whyrl.io.files import AGENT_FILE, ARCHIVE_FILE, read_weights, wrap_read_errors, write_weights
from whyrl.policies.agent import Agent
from whyrl.policies.patched import FORMAT as PATCH_FORMAT
from whyrl.policies.patched import PatchedAgent
from whyrl.repairs.patching import Trial
from whyrl.results.result import FileWriter, Result
from whyrl.runners.rendering import VideoClip


@dataclass(frozen=True, eq=False, repr=False)
class RepairResult(Result):
    """A repaired agent, and how it compares with the original.

    Attributes:
        agent: The repaired agent. If nothing helped, the original with no rules.
        method: "patch" or "retrain".
        pairing: The original agent and the best candidate, on seeds that the repair did not use.
        clips: The two video clips of each rendered seed, by episode index.
        steps: The simulator steps that the repair took.
        random_state: The seed of the repair.
        trials: The rules that a patch tested.
        archive: The retrained model as a Stable-Baselines3 zip file, if there is one.
        curve: For retraining, pairs of simulator steps and mean return on the selection seeds.
        notes: Warnings for the user.
        assumptions: What was inferred about the source.
        kept_files: The files of an earlier run that the last `save` kept, because this run did not help.
    """

    agent: Agent
    method: str
    pairing: Pairing
    clips: Mapping[int, Sequence[VideoClip]]
    steps: int
    random_state: int
    trials: Sequence[Trial] = ()
    archive: bytes | None = None
    curve: Sequence[tuple[int, float]] = ()
    notes: Sequence[str] = ()
    assumptions: Sequence[str] = ()
    kept_files: list[Path] = field(default_factory=list)
    extra_files = (AGENT_FILE, ARCHIVE_FILE)

    @property
    def improved(self) -> bool:
        """Whether a gain was confirmed on the unseen seeds."""
        return self.pairing.improved

    @property
    def rules(self) -> list[str]:
        """The patch's rules as text, in the order in which the agent tries them."""
        episodes = self.pairing.old
        rules = self.agent.rules if isinstance(self.agent, PatchedAgent) else []
        return [rule.describe(episodes.observation, episodes.action) for rule in rules]

    def _preserve_earlier_files(self, directory: Path) -> list[str]:
        paths = [] if self.improved else [directory / name for name in self.extra_files]
        self.kept_files[:] = [path for path in paths if path.is_file() and not _is_empty_patch(path)]
        return [path.name for path in self.kept_files]

    def _get_extra_writers(self) -> dict[str, FileWriter]:
        if self.kept_files:
            return {}
        stored_agent = self.agent.to_stored()
        assert stored_agent is not None
        writers: dict[str, FileWriter] = {AGENT_FILE: lambda path: write_weights(path, *stored_agent)}
        if archive := self.archive:
            writers[ARCHIVE_FILE] = lambda path: path.write_bytes(archive)
        return writers


def _is_empty_patch(path: Path) -> bool:
    """Return whether `path` holds a patch with no rules, as a repair writes when nothing helped."""
    try:
        with wrap_read_errors(path, "an agent"):
            header, _ = read_weights(path)
    except InputError:  # not a safetensors file, such as the zip archive
        return False
    return header.get("format") == PATCH_FORMAT.name and not header.get("rules")


def sort_by_improvement(pairing: Pairing) -> list[int]:
    """Return the episode indices of `pairing`: the fixed seeds first, and otherwise as `by_change`."""
    fixed = set(pairing.fixed)
    return sorted(pairing.indices_by_change, key=lambda index: index not in fixed)
