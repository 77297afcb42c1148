"""Records of the agents that patches apply to, in the user's configuration directory.

A patch's file never names code to run. If the patched agent is code, the source that the user named is
stored here, and on another machine the user names it again.
"""

import hashlib
import json
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from whyrl.core.errors import InputError
from whyrl.io.files import Format, wrap_read_errors, write_atomically
from whyrl.policies.agent import Agent
from whyrl.policies.importing import is_reference
from whyrl.policies.patched import PatchedAgent

FORMAT = Format("whyrl-original", 1)
_PATH_OPTIONS = ("normalize", "agent_config")


def store_original_source(agent: Agent, source: str, load_options: Mapping[str, Any]) -> None:
    """Store `source` and its `load_options`, if `agent` is a patch whose file cannot contain that agent.

    Paths are stored as absolute, since the patch can be opened from another working directory.

    Raises:
        InputError: If the configuration directory cannot be written.
    """
    if not isinstance(agent, PatchedAgent):
        return
    header, _ = agent.to_stored()
    if header["original"]:
        return
    settings = dict(load_options)
    for name in _PATH_OPTIONS:
        if settings.get(name) not in (None, "none"):
            settings[name] = Path(settings[name]).expanduser().resolve()
    record = FORMAT.build_header(source=_resolve_source(source), settings=settings)
    with write_atomically(_get_record_path(header)) as temporary_path:
        temporary_path.write_text(json.dumps(record, default=str))


def load_original_source(header: Mapping[str, Any], path: Path) -> tuple[str, dict[str, Any]]:
    """Return the source and the load options that were stored for the patch at `path`, with `header`."""
    record_path = _get_record_path(header)
    if not record_path.exists():
        raise InputError(
            f"{path} holds rules for an agent that is not in the file ({header['description']}). "
            "Name that agent with `original=SOURCE`."
        )
    with wrap_read_errors(record_path, "the record of a patch's original"):
        record = json.loads(record_path.read_bytes())
        FORMAT.check(record, record_path)
        return record["source"], record["settings"]


def _resolve_source(source: str) -> str:
    """Return `source` with an absolute path in place of a relative path or a top-level module's name."""
    if not is_reference(source) or Path(source).exists():
        return str(Path(source).expanduser().resolve())
    module_name, _, attribute = source.rpartition(":")
    if module_name.endswith(".py"):
        path = Path(module_name)
    elif "." not in module_name:
        path = Path(import_module(module_name).__file__ or "")  # loading the agent has imported it
    else:
        return source
    return source if path.name == "__init__.py" else f"{path.resolve()}:{attribute}"


def _get_record_path(header: Mapping[str, Any]) -> Path:
    file_name = hashlib.sha256(str(header["token"]).encode()).hexdigest()[:32]
    return Path(click.get_app_dir("whyrl"), "originals", file_name)
