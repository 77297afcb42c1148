"""Falls and crashes that an environment reports in its info."""

import re
from collections.abc import Mapping
from typing import Any

# Whole keys only: `distance_to_collision` and `no_fall` are not accidents.
_ACCIDENT_KEY = re.compile(
    r"(?:is_|has_|reward_)?(?:(?P<fell>fall|fallen|fell)|(?P<crashed>crash|crashed|collision|collided))"
    r"(?:_reward|_penalty)?",
    re.IGNORECASE,
)


def find_accident_keys(info: Mapping[str, Any]) -> dict[str, str]:
    """Return "fell" or "crashed" by each key of `info` that is a flag or a reward term for one."""
    matches = {key: _ACCIDENT_KEY.fullmatch(key) for key, value in info.items() if not isinstance(value, str)}
    return {key: str(match.lastgroup) for key, match in matches.items() if match}
