"""Reads a Stable-Baselines3 archive from its JSON fields and weights. None of its pickles is run."""

import io
import json
import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.files import ARCHIVE_MARK, require_unpacked_size, wrap_read_errors
from whyrl.policies.env_setup import EnvSetup
from whyrl.policies.loaders.file_loader import FileLoader, read_header
from whyrl.policies.loaders.sb3_data import read_data, read_pickled_field, read_space
from whyrl.policies.loaders.sb3_evidence import Batch, TrainingEvidence, to_batch
from whyrl.policies.loaders.sb3_policy import SB3Policy, UnsupportedPolicy, get_family
from whyrl.policies.loaders.sb3_statistics import (
    Statistics,
    StatisticsSearch,
    apply_choice,
    skip_normalization,
)
from whyrl.policies.loaders.torch_files import OWN_CODE, read_tensors
from whyrl.policies.loaders.torch_pickle import MAX_UNPACKED_BYTES
from whyrl.policies.loaders.zoo_run import find_zoo_run, read_zoo_frame_stack
from whyrl.policies.network import NetworkAgent

ENV_SETUP_ENTRY = "whyrl-env-setup.json"  # in an archive that whyrl wrote: `EnvSetup.to_json`
_KIND = "a Stable-Baselines3 archive"


def is_archive(path: Path) -> bool:
    """Return whether `path` is a Stable-Baselines3 or sb3-contrib archive."""
    return read_header(path, 2) == b"PK" and zipfile.Path(path, "policy.pth").exists()


def load_archive(path: Path, normalize: str | Path | None = None) -> NetworkAgent:
    """Return the agent in a Stable-Baselines3 or sb3-contrib archive.

    Args:
        path: The archive.
        normalize: Its VecNormalize file, or "none". By default the statistics are searched for.
    """
    with wrap_read_errors(path, _KIND):
        data = read_data(path)
        try:
            policy = SB3Policy(
                family=get_family(data["policy_class"]["__module__"]),
                settings=data.get("policy_kwargs") or {},
                use_sde=bool(data.get("use_sde")),
                weights=_read_weights(path),
                observation_space=read_space(data["observation_space"]),
                action_space=read_space(data["action_space"]),
            )
            statistics, env_setup = _find_training_setup(path, data, normalize)
            assumptions = ("Read from JSON fields and weights; no pickled code ran.", statistics.assumption)
            agent = policy.to_agent(statistics.normalizer, assumptions, env_setup)
        except UnsupportedPolicy as error:
            raise InputError(f"{path} cannot be rebuilt from its weights: {error}. {OWN_CODE}") from error
    return replace(agent, check_env=statistics.check)


def _read_weights(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        require_unpacked_size(path, archive.getinfo("policy.pth").file_size, MAX_UNPACKED_BYTES)
        weights = read_tensors(path, io.BytesIO(archive.read("policy.pth")))
    if not all(np.isfinite(array).all() for array in weights.values()):
        raise InputError(f"{path} has NaN or infinite weights. Use an earlier checkpoint.")
    return weights


def _find_training_setup(
    path: Path, data: Mapping[str, Any], normalize: str | Path | None
) -> tuple[Statistics, EnvSetup]:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if ARCHIVE_MARK in names:  # the files around it, and `normalize` in `compare`, are the original's
            fields = json.loads(archive.read(ENV_SETUP_ENTRY)) if ENV_SETUP_ENTRY in names else None
            reason = "whyrl retrained it, with any statistics folded into its first layer"
            return skip_normalization(reason), EnvSetup.from_json(fields)
    evidence = _build_evidence(path, data)
    zoo_run = find_zoo_run(path)
    env_setup = zoo_run.build_env_setup() if zoo_run else EnvSetup()
    if normalize is not None:
        return apply_choice(str(path), evidence, normalize), env_setup

    @cache
    def read_neighbor(other_path: Path) -> tuple[TrainingEvidence, bool]:
        with wrap_read_errors(other_path, _KIND):
            other = read_data(other_path)
            start_time = other.get("start_time")  # of the call to `learn`
            is_same_run = bool(start_time) and start_time == data.get("start_time")
            return _build_evidence(other_path, other), is_same_run

    return StatisticsSearch(path, evidence, zoo_run, read_neighbor).select_statistics(), env_setup


def _build_evidence(path: Path, data: Mapping[str, Any]) -> TrainingEvidence:
    def read_batch(name: str) -> Batch:
        return to_batch(read_pickled_field(data[name]) if data.get(name) else None)

    family = get_family(data["policy_class"]["__module__"])
    entry = zipfile.Path(path, "_stable_baselines3_version")
    version = tuple(map(int, re.findall(r"\d+", entry.read_text("ascii"))[:2])) if entry.exists() else ()
    return TrainingEvidence(
        last=read_batch("_last_obs"),
        original=read_batch("_last_original_obs"),
        observation_space=read_space(data["observation_space"]),
        is_trained=bool(data.get("num_timesteps")) and "_last_original_obs" in data,
        is_off_policy=family.is_off_policy,
        is_last_current=family.name != "ARS",
        is_float32_output=version >= (1, 2),
    )


LOADER = FileLoader(
    description=_KIND,
    is_match=is_archive,
    load=load_archive,
    option_names=("normalize",),
    read_frame_count=read_zoo_frame_stack,
)
