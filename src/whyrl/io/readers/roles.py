"""Assigns roles to columns: as the user states them, and for a plain table by their names."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

import numpy as np

from whyrl.core.errors import InputError, require_choice
from whyrl.io.readers.names import (
    ROLES,
    VECTOR_ROLES,
    get_column_role,
    get_role,
    normalize_name,
    parse_vector_entry,
)
from whyrl.io.readers.options import format_column_option
from whyrl.io.readers.table import StepTable, format_names
from whyrl.io.readers.values import is_mostly_numeric

# Suffixes of a quantity that is computed from the observation or the action, and is not an entry of it.
_DERIVED_SUFFIXES = {
    "observation": r"(?:values?|visits?|visit_count|pred|predicted|estimate|(?:in|out)_\d+)",
    "action": (
        r"(?:\w+_)?(?:prob\w*|log_?p\w*|dist|logits?|masks?|values?|names?|labels?|greedy|optimal|best|expert"
        r"|raw|mean|std|noise|entropy|pred|predicted|(?:in|out)_\d+)(?:_\w+)?"
    ),
}
_EXECUTED_ACTION_SUFFIX = r"(?:taken|executed|applied)(?:_\w+)?"
_NOT_A_FEATURE = (
    r"^(info|unnamed|index|prev|next_|config|total|cum|episode)|_next$|success|crash|fail|won|outcome|return"
    r"|score|reward|time|date|value|prob|logp"
)


def resolve_stated_roles(table: StepTable, stated: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the columns of each role in `stated`, whose values are comma-separated patterns or "none"."""
    roles = {}
    for role, patterns in stated.items():
        require_choice("A column's role", role, ROLES)
        roles[role] = _match_patterns(table, role, patterns)
        if len(roles[role]) > 1 and role not in (*VECTOR_ROLES, "stream"):
            raise InputError(
                f"{format_column_option(role, patterns)} matches {len(roles[role])} columns, "
                f"and the {role} takes one column."
            )
    return roles


def infer_roles(table: StepTable, stated: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return the `stated` roles, and those that the names of the other columns identify."""
    stated_names = {name for names in stated.values() for name in names}
    candidates = [name for name in table.columns if name not in stated_names and not name.startswith("@")]
    normalized = set(map(normalize_name, candidates))
    if {"r", "l", "t"} <= normalized and not stated and "action" not in map(get_column_role, candidates):
        raise InputError(
            f"{table.name} has only each episode's totals, as a Monitor file does, and whyrl needs every "
            "step. Record them by running whyrl record on the agent, with `env`."
        )
    roles = dict(stated)
    for role in ROLES:
        if role not in stated:
            roles[role] = _select_columns(table, role, candidates)
    assigned = {name for names in roles.values() for name in names}
    unassigned = [name for name in candidates if name not in assigned]
    if not roles["time"] and "time" not in stated:
        roles["time"] = [name for name in unassigned if table.columns[name].dtype.kind == "M"][:1]
    if not roles["observation"]:
        roles["observation"] = _infer_observation(table, unassigned)
    for role in ("next_observation", "final_observation"):
        if role not in stated:
            roles[role] = _align_entries(roles[role], roles["observation"])
    if not roles["next_observation"] and "next_observation" not in stated:
        roles["next_observation"] = _find_next_columns(roles["observation"], unassigned)
    reward_like = [name for name in unassigned if re.search("reward|return|score", normalize_name(name))]
    if reward_like and not roles["reward"] and "reward" not in stated:
        table.notes.append(
            f"Rewards are zero: {format_names(reward_like)} may be a total or one term. If it is each "
            f"step's reward, add --column reward={reward_like[0]}."
        )
    return roles


def match_pattern(names: list[str], pattern: str) -> list[str]:
    """Return the `names` that equal `pattern` or, if none does, match it as a glob. Case is ignored."""
    pattern = pattern.strip().lower()
    exact = [name for name in names if name.lower() == pattern]
    return exact or [name for name in names if fnmatchcase(name.lower(), pattern)]


def _match_patterns(table: StepTable, role: str, patterns: str) -> list[str]:
    if patterns.strip().lower() == "none":
        return []
    if patterns in table.columns:
        return [patterns]
    visible = [name for name in table.columns if not name.startswith("@")]
    names: list[str] = []
    for pattern in patterns.split(","):
        is_added_column = pattern.strip().startswith("@")
        matches = match_pattern(list(table.columns) if is_added_column else visible, pattern)
        if not (matches := matches or table.select_names(pattern.strip())):
            raise InputError(
                f"{format_column_option(role, patterns)}: {table.name} has no column {pattern!r}. "
                f"It has {format_names(visible, 22)}."
            )
        names += _sort_numbered(matches)
    return names


def _select_columns(table: StepTable, role: str, candidates: list[str]) -> list[str]:
    """Return the columns of `role`: one that holds all of it, such as obs, or entries, such as obs_0."""
    whole = [name for name in candidates if get_role(name) == role]
    words = [name for name in whole if len(normalize_name(name)) > 1]
    entries = [name for name in candidates if not get_role(name) and get_column_role(name) == role]
    if role == "stream":
        return whole
    if role in ("step", "time"):
        return (words or whole)[:1]
    if role == "final_observation":  # terminal_state may as well be a flag
        whole = [name for name in whole if "obs" in name.lower() or table.columns[name].ndim > 1]
        words = whole
    entries = _drop_derived_entries(table, role, entries, bool(words))
    if words and entries and not all(map(_is_numbered, entries)):
        table.notes.append(
            f"The {role} is {words[0]}, without {format_names(entries)}. "
            f"To change that, add --column {role}=NAMES."
        )
        entries = []
    vectors: dict[str, list[str]] = {}
    for name in entries:
        entry = parse_vector_entry(name)
        assert entry
        vectors.setdefault(entry.prefix, []).append(name)
    letters = [name for name in whole if not vectors or normalize_name(name) in vectors]
    choices = [[name] for name in words or letters] + [_sort_numbered(names) for names in vectors.values()]
    if not all(_has_equal_values(table, choices[0], choice) for choice in choices[1:]):
        raise _create_ambiguity_error(table, role, choices)
    return choices[0] if choices else []


def _drop_derived_entries(table: StepTable, role: str, entries: list[str], has_whole: bool) -> list[str]:
    """Return `entries` without columns such as state_value or action_prob."""
    if role not in _DERIVED_SUFFIXES:
        return entries
    flat = [name for name in entries if "." not in name]  # a nested key is an entry by construction
    derived = [name for name in flat if re.fullmatch(_DERIVED_SUFFIXES[role], _get_suffix(name))]
    kept = [name for name in entries if name not in derived]
    if role == "action":
        executed = [name for name in kept if re.fullmatch(_EXECUTED_ACTION_SUFFIX, _get_suffix(name))]
        if executed and len(executed) < len(kept) and not has_whole:
            others = [name for name in kept if name not in executed]
            raise _create_ambiguity_error(table, role, [executed, others])
        return kept
    if derived and not has_whole and not kept:
        return derived
    if derived and not has_whole and not all(map(_is_numbered, kept)):
        raise _create_ambiguity_error(table, role, [kept, entries])
    return kept


def _create_ambiguity_error(table: StepTable, role: str, choices: list[list[str]]) -> InputError:
    listed = " or ".join(names[0] if len(names) == 1 else f"({format_names(names)})" for names in choices)
    return InputError(
        f"In {table.name}, the {role} could be {listed}. Choose with {format_column_option(role)}."
    )


def _has_equal_values(table: StepTable, names: list[str], other_names: list[str]) -> bool:
    return len(names) == len(other_names) and all(
        np.array_equal(table.columns[name], table.columns[other])
        for name, other in zip(names, other_names, strict=True)
    )


def _infer_observation(table: StepTable, unassigned: list[str]) -> list[str]:
    features = [
        name
        for name in unassigned
        if is_mostly_numeric(table.columns[name])
        and not get_column_role(name)
        and not re.search(_NOT_A_FEATURE, normalize_name(name))
    ]
    if features:
        omitted = [name for name in unassigned if name not in features]
        omission = f", without {format_names(omitted)}" if omitted else ""
        table.notes.append(
            f"The observation is {format_names(features)}{omission}. That is a guess: "
            "change it with --column observation=NAMES."
        )
    return features


def _find_next_columns(observation: list[str], unassigned: list[str]) -> list[str]:
    """Return next_x or x_next for each x in `observation`, if every one has such a column."""
    by_name = {normalize_name(name): name for name in unassigned}
    stems = map(normalize_name, observation)
    next_names = [by_name.get(f"next_{stem}") or by_name.get(f"{stem}_next") or "" for stem in stems]
    return next_names if all(next_names) else []


def _align_entries(names: list[str], observation: list[str]) -> list[str]:
    """Return `names` in the order of the `observation` columns that have the same suffixes."""
    by_suffix = {_get_suffix(name): name for name in names}
    suffixes = list(map(_get_suffix, observation))
    if len(by_suffix) == len(names) and all(suffix and suffix in by_suffix for suffix in suffixes):
        return [by_suffix[suffix] for suffix in suffixes]
    return names


def _get_suffix(name: str) -> str:
    entry = parse_vector_entry(name)
    return entry.suffix if entry else ""


def _is_numbered(name: str) -> bool:
    return _get_suffix(name).isdigit()


def _sort_numbered(names: list[str]) -> list[str]:
    """Return obs_10 after obs_9, whatever their order in the file. Other names keep their order."""
    stems = {re.sub(r"\d+", "0", name.lower()) for name in names}
    if len(stems) != 1 or any(len(re.findall(r"\d+", name)) != 1 for name in names):
        return names
    return sorted(names, key=lambda name: int(re.sub(r"\D", "", name)))
