"""Selects the VecNormalize statistics of a Stable-Baselines3 model, or refuses the model."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from whyrl.core.errors import InputError
from whyrl.io.files import wrap_read_errors
from whyrl.io.pickles import InertUnpickler
from whyrl.policies.loaders.sb3_evidence import Batch, RawObservationCheck, TrainingEvidence, to_batch
from whyrl.policies.loaders.zoo_run import ZooRun
from whyrl.policies.normalization import Normalizer

NORMALIZE_HINT = "Name its statistics with `normalize=PATH`, or pass `normalize='none'`."
_MAX_ERROR = 1e-2  # in standard deviations: statistics saved a few steps after the model still match
_MAX_DIRECTORY_COUNT = _MAX_FILE_COUNT = 200


class Statistics(NamedTuple):
    """The `normalizer` to apply, the `assumption` to state, and a `check` of it against the environment."""

    normalizer: Normalizer
    assumption: str
    check: RawObservationCheck | None = None


class StatisticsFile(NamedTuple):
    path: Path
    normalizer: Normalizer
    old_observations: Batch

    def compute_error(self, evidence: TrainingEvidence) -> float:
        return evidence.compute_error(self.normalizer, self.old_observations)

    def accept(self, evidence: TrainingEvidence, reason: str) -> Statistics:
        """Return these statistics. `reason` is stated if `evidence` does not verify them."""
        if not self.normalizer.moments:
            return skip_normalization(f"{self.path.name} normalises rewards only")
        if self.compute_error(evidence) < _MAX_ERROR:
            basis = "They reproduce the model's last training observation"
        else:
            basis = f"The model cannot verify them; {reason}"
        sentence = f"Observations are normalised with the statistics in {self.path.name}, frozen. {basis}."
        return Statistics(self.normalizer, sentence)


def read_statistics(path: Path) -> StatisticsFile:
    """Read the file of `VecNormalize.save` at `path`. Nothing that it names is imported or called."""
    with wrap_read_errors(path, "VecNormalize statistics"), path.open("rb") as file:
        wrapper = InertUnpickler(file).load()
        return StatisticsFile(path, Normalizer.create(wrapper), to_batch(getattr(wrapper, "old_obs", None)))


def skip_normalization(reason: str, check: RawObservationCheck | None = None) -> Statistics:
    """Return the statistics that change nothing, with `reason` in their assumption."""
    return Statistics(Normalizer(), f"Observations are not normalised: {reason}.", check)


def apply_choice(name: str, evidence: TrainingEvidence, choice: str | Path) -> Statistics:
    """Return the statistics that the user's `choice` (a path or "none") gives to the model `name`."""
    if str(choice).lower() == "none":
        return Statistics(Normalizer(), "Observations are not normalised, as requested.")
    file = read_statistics(Path(choice).expanduser())
    if file.normalizer.moments and evidence.infer_normalization() is False:
        raise InputError(
            f"{name} was trained on observations that were not normalised, so {choice} does not belong to "
            "it. Leave out `normalize`."
        )
    return file.accept(evidence, "they were named with --normalize")


def proceed_without_file(name: str, evidence: TrainingEvidence, is_normalized: bool | None) -> Statistics:
    """Return no statistics for the model `name`, or raise InputError if `is_normalized` is true."""
    if is_normalized:
        raise InputError(
            f"{name} was trained under VecNormalize, and its statistics (vecnormalize.pkl) were not found. "
            f"Without them it would act on the wrong inputs. {NORMALIZE_HINT}"
        )
    if is_normalized is False:
        return skip_normalization("the model was trained on raw observations")
    if not evidence.list_undecided_keys():
        return skip_normalization("no statistics were found, and the model does not show if it had any")
    message = (
        f"{name} appears to have been trained under VecNormalize: its last training observation is not one "
        f"that this environment gives, and no statistics for it were found. {NORMALIZE_HINT}"
    )
    return skip_normalization(
        "no statistics were found, and the last training observation shows no sign of any",
        RawObservationCheck(evidence, message),
    )


@dataclass(frozen=True)
class StatisticsSearch:
    """Looks for an archive's statistics in the directories around it.

    Attributes:
        archive: The archive's path.
        evidence: Its last training observations.
        zoo_run: The RL Zoo run that it belongs to, if any.
        read_neighbor: Returns another archive's evidence, and whether it is of the same training run.
    """

    archive: Path
    evidence: TrainingEvidence
    zoo_run: ZooRun | None
    read_neighbor: Callable[[Path], tuple[TrainingEvidence, bool]]

    def select_statistics(self) -> Statistics:
        """Return the archive's statistics. Raises InputError if the files do not determine them."""
        evidence = self.evidence
        zoo_run = self.zoo_run
        is_normalized = evidence.infer_normalization()
        if zoo_run and (is_normalized is None or zoo_run.is_reward_only):
            is_normalized = zoo_run.normalizes_observations
        if is_normalized is False:
            return proceed_without_file(str(self.archive), evidence, is_normalized)
        directories = dict.fromkeys([self.archive.parent, *([zoo_run.directory] if zoo_run else [])])
        adjacent = [read_statistics(path) for directory in directories for path in _list_files(directory)]
        owner = _get_owner(self.archive)
        named = [file for file in adjacent if _get_owner(file.path) == owner]
        in_run = [file for file in adjacent if zoo_run and file.path.parent == zoo_run.directory]
        for files, reason in (
            (self._filter_verified(named), ""),
            (self._filter_verified(adjacent), ""),
            (self._filter_unclaimed(named), "they are named after the archive"),
            (self._filter_unclaimed(in_run), "they belong to its RL Zoo run"),
        ):
            if files:
                return self._require_one(files).accept(evidence, reason)
        if files := self._filter_verified(list(self._read_distant_files())):
            raise InputError(
                f"{self.archive} was trained under VecNormalize, and its statistics are not beside it. "
                f"{files[0].path} reproduces its last training observation: pass "
                f"`normalize={str(files[0].path)!r}`."
            )
        return self._select_unverified(adjacent, is_normalized)

    def _select_unverified(self, adjacent: list[StatisticsFile], is_normalized: bool | None) -> Statistics:
        if same_run := [file for file in adjacent if True in self._list_claims(file)]:
            reason = "they match another archive of the same training run"
            if len(same_run) == 1:
                return same_run[0].accept(self.evidence, reason)
        unclaimed = self._filter_unclaimed(adjacent)
        if not unclaimed:
            return proceed_without_file(str(self.archive), self.evidence, is_normalized)
        file = self._require_one(unclaimed)
        if not self.evidence.can_verify and not self._list_neighbors():
            return file.accept(self.evidence, "they are the only ones beside the only archive")
        raise InputError(
            f"{file.path} cannot be shown to belong to {self.archive.name}: it does not reproduce the "
            f"model's last training observation, so it is of another model or another step. {NORMALIZE_HINT}"
        )

    def _filter_verified(self, files: list[StatisticsFile]) -> list[StatisticsFile]:
        errors = [file.compute_error(self.evidence) for file in files]
        return [file for file, error in zip(files, errors, strict=True) if error == min(errors) < _MAX_ERROR]

    def _filter_unclaimed(self, files: list[StatisticsFile]) -> list[StatisticsFile]:
        """Drop the files that are named after another archive, or that match one of another run."""
        other_owners = {_get_owner(path) for path in self._list_neighbors()} - {_get_owner(self.archive)}
        return [
            file
            for file in files
            if _get_owner(file.path) not in other_owners and set(self._list_claims(file)) != {False}
        ]

    def _list_claims(self, file: StatisticsFile) -> list[bool]:
        """Return, for each other archive that verifies `file`, whether it is of the same training run."""
        claims = []
        for path in self._list_neighbors():
            with suppress(InputError):  # not an archive that whyrl reads
                evidence, is_same_run = self.read_neighbor(path)
                if file.compute_error(evidence) < _MAX_ERROR:
                    claims.append(is_same_run)
        return claims

    def _list_neighbors(self) -> list[Path]:
        return [path for path in sorted(self.archive.parent.glob("*.zip")) if path.name != self.archive.name]

    def _read_distant_files(self) -> Iterator[StatisticsFile]:
        """Yield the statistics in the parent, sibling and child directories."""
        directory = self.archive.absolute().parent
        nearby = (
            path
            for root in (directory, directory.parent)
            for path in islice(root.glob("*/"), _MAX_DIRECTORY_COUNT)
        )
        for other_directory in sorted({directory.parent, *nearby} - {directory}):
            with suppress(InputError, OSError):
                yield from map(read_statistics, _list_files(other_directory)[:_MAX_FILE_COUNT])

    def _require_one(self, files: list[StatisticsFile]) -> StatisticsFile:
        if len(files) > 1:
            names = ", ".join(sorted(str(file.path) for file in files)[:5])
            raise InputError(
                f"Several VecNormalize files could belong to {self.archive.name}: {names}. {NORMALIZE_HINT}"
            )
        return files[0]


def _list_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*.pkl") if path.is_file() and _has_statistics(path))


def _has_statistics(path: Path) -> bool:
    if re.search(r"vec[_-]?norm", path.name, re.IGNORECASE):
        return True  # even if it is damaged, which must be reported and not passed over
    with path.open("rb") as file:
        return b"VecNormalize" in file.read(256)


def _get_owner(path: Path) -> str:
    """`run_vecnormalize_500_steps.pkl` and `run_500_steps.zip` have the same owner."""
    return re.sub(r"vec[_-]?norm(alize)?|stats|[\W_]", "", path.stem.lower())
