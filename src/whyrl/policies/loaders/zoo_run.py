"""The RL Zoo's settings files around an archive, in its training layout or its Hugging Face Hub layout."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from whyrl.io.files import wrap_read_errors
from whyrl.policies.env_setup import UNREADABLE, EnvSetup, WrapperSpec

_ORDERED_DICT = "python/object/apply:collections.OrderedDict"
_ZOO_CONFIG = re.compile(rf"\A!!{_ORDERED_DICT}|^(env_wrapper|n_timesteps):".encode(), re.MULTILINE)
_NEUTRAL_VEC_WRAPPERS = ("VecMonitor", "VecCheckNan", "VecTransposeImage")  # the policy sees no difference


@dataclass(frozen=True)
class ZooRun:
    """A run's settings: their `directory`, its config.yml (`config`) and its args.yml (`arguments`)."""

    directory: Path
    config: dict[str, Any]
    arguments: dict[str, Any]

    @property
    def is_reward_only(self) -> bool:
        """Whether `normalize` has norm_obs=False. It may be Python source, which is never evaluated."""
        return bool(re.search(r"norm_obs\W+False", str(self.config.get("normalize"))))

    @property
    def normalizes_observations(self) -> bool:
        return bool(self.config.get("normalize")) and not self.is_reward_only

    @property
    def frame_count(self) -> int | None:
        stacks = [spec for spec in self._list_wrappers("vec_env_wrapper") if spec.name == "VecFrameStack"]
        return self.config.get("frame_stack") or (stacks[0].arguments["n_stack"] if stacks else None)

    def build_env_setup(self) -> EnvSetup:
        """Return the wrappers and arguments that the Zoo's `enjoy` script would apply."""
        env_id = str(self.arguments.get("env") or "")
        wrappers = self._list_wrappers("env_wrapper")
        if "NoVel-v" in env_id:  # the Zoo registers these ids itself
            wrappers.insert(0, WrapperSpec("rl_zoo3.wrappers.MaskVelocityWrapper"))
        for spec in self._list_wrappers("vec_env_wrapper"):
            is_frame_stack = spec.name == "VecFrameStack" and spec.arguments.keys() == {"n_stack"}
            if spec.name not in _NEUTRAL_VEC_WRAPPERS and not is_frame_stack:
                wrappers.append(spec)
        env_args = dict(self.arguments.get("env_kwargs") or self.config.get("env_kwargs") or {})
        if (path := self.directory / "env_kwargs.yml").is_file():
            env_args |= _read_settings(path)
        env_args.pop("render_mode", None)
        return EnvSetup(tuple(wrappers), env_args, env_id.replace("NoVel-v", "-v") or None)

    def _list_wrappers(self, key: str) -> list[WrapperSpec]:
        """An entry is a name, or a mapping from one name to its arguments."""
        entries = self.config.get(key) or []
        return [
            WrapperSpec(str(path), arguments or {})
            for entry in (entries if isinstance(entries, list) else [entries])
            for path, arguments in (entry.items() if isinstance(entry, dict) else [(entry, None)])
        ]


def find_zoo_run(archive: Path) -> ZooRun | None:
    """Return the RL Zoo run that `archive` belongs to, or None.

    Training keeps the settings in a directory named after the environment, and the Hub beside the archive.
    """
    nested = sorted(path.parent for path in archive.parent.glob("*/args.yml"))
    for directory in dict.fromkeys([archive.with_suffix(""), archive.parent, *nested]):
        config_path = directory / "config.yml"
        arguments_path = directory / "args.yml"
        if not config_path.is_file():
            continue
        if directory == archive.parent and not _ZOO_CONFIG.search(config_path.read_bytes()):
            continue  # another program's file of that name
        arguments = _read_settings(arguments_path) if arguments_path.is_file() else {}
        env_name = str(arguments.get("env")).replace("/", "-")
        if directory in (archive.with_suffix(""), archive.parent) or directory.name == env_name:
            return ZooRun(directory, _read_settings(config_path), arguments)
    return None


def read_zoo_frame_stack(archive: Path) -> int | None:
    """Return the number of frames that the RL Zoo run of `archive` stacks, or None."""
    zoo_run = find_zoo_run(archive)
    return zoo_run.frame_count if zoo_run else None


class _SettingsLoader(yaml.SafeLoader):
    """Reads the Python tags that the Zoo writes as plain data, and constructs no object."""


def _construct_python_tag(loader: Any, tag: str, node: Any) -> Any:
    if f"python/{tag}" == _ORDERED_DICT:
        arguments = loader.construct_sequence(node, deep=True)
        return dict(arguments[0] if arguments else ())
    if tag == "tuple":
        return loader.construct_sequence(node, deep=True)
    return tag.removeprefix("name:") if tag.startswith("name:") and "rapper" in tag else UNREADABLE


_SettingsLoader.add_multi_constructor("tag:yaml.org,2002:python/", _construct_python_tag)


def _read_settings(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path, "RL Zoo settings"):
        return dict(yaml.load(path.read_bytes(), _SettingsLoader) or {})
