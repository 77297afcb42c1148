"""Click callbacks that convert the text of an option to its value."""

import ast
import re
from itertools import chain, islice
from typing import Any

import click

from whyrl.core.errors import MAX_EPISODES

_SEED_RANGE = re.compile(r"\s*(?P<first>\d{1,20})\s*(?:-\s*(?P<last>\d{1,20})\s*)?")
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


def parse_seeds(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    """Return the distinct seeds of a text such as "3,8,20-29", in order. A range includes its end."""
    if text is None:
        return None
    ranges = []
    for part in text.split(","):
        match = _SEED_RANGE.fullmatch(part)
        seed_range = range(int(match["first"]), int(match["last"] or match["first"]) + 1) if match else None
        if not seed_range:
            raise click.BadParameter(f"expected 17, 0-39 or 3,8,20-29, with ascending ranges, got {text!r}.")
        ranges.append(seed_range)
    seeds = list(islice(chain(*ranges), MAX_EPISODES + 1))
    if len(seeds) > MAX_EPISODES:
        raise click.BadParameter(f"the limit is {MAX_EPISODES:,} seeds.")
    return list(dict.fromkeys(seeds))


def parse_keywords(
    context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any]:
    """Return KEY=VALUE pairs as a dict. A value is a Python literal if it parses as one, and else text."""
    keywords = {}
    for pair in pairs:
        key, separator, text = (part.strip() for part in pair.partition("="))
        if not (separator and key.isidentifier()):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE, as in enable_wind=True.")
        try:
            keywords[key] = ast.literal_eval(text)
        except ValueError, SyntaxError:
            keywords[key] = _CONSTANTS.get(text.lower(), text)
    return keywords


def parse_columns(
    context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str]:
    """Return ROLE=NAME pairs as a dict from each role to its column names."""
    columns = {}
    for pair in pairs:
        role, separator, names = pair.partition("=")
        if not separator:
            raise click.BadParameter(f"{pair!r} is not ROLE=NAME, as in reward=score.")
        columns[role.strip().lower()] = names
    return columns
