"""The column names that identify a role in a plain table."""

import re
from functools import lru_cache
from typing import NamedTuple

_OBSERVATION = r"(?:obs|observation|state)s?"
_INDEX_SUFFIX = r"_?(?:id|index|idx|num|number|no)"
# Whole names, after `normalize_name`.
_ROLE_PATTERNS = {
    "episode": rf"(?:episode|eps?|traj|trajectory|rollout)(?:{_INDEX_SUFFIX})?s?|mdp_id",
    "stream": rf"(?:env|worker|agent|run)(?:{_INDEX_SUFFIX})?",
    "step": (
        rf"(?:(?:time|episode)_?)?step(?:s|{_INDEX_SUFFIX})?|t|iteration|(?:transition|sequence)_number"
        r"|frame(?:_index)?"
    ),
    "time": r"(?:date_?|wall_?)?time(?:_?stamp)?s?(?:_(?:utc|s|ms|us|ns))?|date|ts|(?:created|logged)_at",
    "seed": r"(?:(?:episode|reset|env)_?)?seeds?",
    "final_observation": rf"(?:infos?_)?(?:final|terminal)_?{_OBSERVATION}",
    "next_observation": rf"(?:next|new)_?{_OBSERVATION}|{_OBSERVATION}_next",
    "observation": rf"{_OBSERVATION}|s",
    "mask": r"action_?masks?",
    "action": r"(?:action|act)s?|a",
    "reward": r"(?:(?:step|immediate)_)?(?:reward|rew)s?|r",
    "terminated": r"(?:is_)?(?:terminated|termination|terminal)s?",
    "truncated": r"(?:is_|(?:infos?_)?time_?limit_)?(?:truncated|truncation|timeout)s?",
    "done": r"(?:is_|episode_)?(?:done|last|end)s?",
    "start": r"(?:is_|episode_)?(?:start|first)s?",
    "success": r"(?:infos?_)?(?:is_?|episode_|task_)?(?:success(?:es|ful)?|succeeded)",
}
ROLES = tuple(_ROLE_PATTERNS)
VECTOR_ROLES = ("final_observation", "next_observation", "observation", "mask", "action")
END_FLAGS = ("terminated", "truncated", "done")
FLAGS = (*END_FLAGS, "start")


class VectorEntry(NamedTuple):
    """A column such as obs_3 or state_x."""

    role: str
    prefix: str  # obs, state
    suffix: str  # 3, x


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return `name` in snake_case."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


@lru_cache(maxsize=4096)
def get_role(name: str) -> str | None:
    """Return the role that the column `name` has on its own."""
    normalized = normalize_name(name)
    if name.startswith("@"):
        return None
    return next((role for role, pattern in _ROLE_PATTERNS.items() if re.fullmatch(pattern, normalized)), None)


@lru_cache(maxsize=4096)
def parse_vector_entry(name: str) -> VectorEntry | None:
    """Return the vector that the column `name` is one entry of."""
    normalized = normalize_name(name)
    if get_role(name) or re.match(r"[as]_\D", normalized):
        return None
    for role in VECTOR_ROLES:
        if match := re.fullmatch(rf"({_ROLE_PATTERNS[role]})(_.+|\d+(?:_next)?)", normalized):
            suffix = match[2].strip("_")
            if role == "observation" and suffix.endswith("_next"):
                return VectorEntry("next_observation", match[1], suffix.removesuffix("_next"))
            return VectorEntry(role, match[1], suffix)
    return None


def get_column_role(name: str) -> str | None:
    """Return the role that the column `name` has, on its own or as an entry of a vector."""
    entry = parse_vector_entry(name)
    return entry.role if entry else get_role(name)
