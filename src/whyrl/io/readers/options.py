"""The options that resolve an ambiguous log."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from whyrl.core.errors import InputError, require_choice

AUTORESET_MODES = ("next-step", "same-step", "disabled")
ROW_ORDERS = ("oldest-first", "newest-first", "interleaved")
DECIMAL_MARKS = ("point", "comma")
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read_episodes`, which documents them."""

    columns: Mapping[str, str] = field(default_factory=dict)
    split: int | str | None = None
    autoreset: str | None = None
    row_order: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        choices = {"autoreset": AUTORESET_MODES, "row_order": ROW_ORDERS, "decimal": DECIMAL_MARKS}
        for name, allowed in choices.items():
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), allowed)
        if self.split is not None:
            parse_split(self.split)

    def reject_options(self, reason: str, *names: str) -> None:
        """Raise InputError if one of the options in `names` is set. `reason` says why it has no effect."""
        for name in names:
            if getattr(self, name) is not None:
                raise InputError(f"`{name}={getattr(self, name)!r}` does not apply: {reason}. Leave it out.")


def format_column_option(role: str, name: str = "NAME") -> str:
    """Return the `columns` argument that gives `role` to the column `name`, for an error message."""
    return f"`columns={{{role!r}: {name!r}}}`"


def parse_split(split: int | str) -> int | np.timedelta64:
    """Return `split` as a step count or as a period."""
    match = re.fullmatch(rf"(\d{{1,12}}(?:\.\d+)?) *({'|'.join(_UNIT_SECONDS)})?", str(split).strip().lower())
    if match and match[2] and 1e-6 <= (seconds := float(match[1]) * _UNIT_SECONDS[match[2]]) < 1e11:
        return np.timedelta64(round(seconds * 1e6), "us")
    if match and not match[2] and match[1].isdigit() and int(match[1]) > 0:
        return int(match[1])
    raise InputError(
        "`split` must be a positive step count, such as 500, or a period, such as 30min "
        f"(units: {', '.join(_UNIT_SECONDS)}), got {split!r}."
    )
