"""Keeps the credentials among an environment's arguments out of everything that whyrl prints or stores."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

REDACTED = "[redacted]"

_MIN_SECRET_LENGTH = 4  # a shorter literal would also match unrelated text
# `obs_key` names an entry of a dictionary, and `has_key` a state of a grid world.
_NOT_A_CREDENTIAL = (
    r"(?:obs|observation|state|image|goal|action|mask|reward|info|success|has|use|with)[_-]?key\b"
)
_SECRET_NAME = (
    rf"(?<![\w-])(?:--?)?(?!{_NOT_A_CREDENTIAL})"
    r"(?:[\w-]{0,60}?(?:secret|passw(?:or)?d|passphrase|credential|(?:api|access|private)[_-]?key)[\w-]{0,60}"
    r"|[\w-]{0,60}?(?:token|authorization|cookie|signature|(?-i:Key))"
    r"|(?:[\w-]{0,60}?[_-])?(?:key|auth|pwd|pass|pw|sig|jwt|bearer|pat))"
)
_VALUE = r"""b?'(?:\\.|[^'\\])*'|b?"(?:\\.|[^"\\])*"|\([^)]*\)|\[[^\]]*\]|\{[^}]*\}|[^\s,&;'")}\]]+"""
_SECRET_PATTERNS = (
    re.compile(r"""://[^\s/:@'"]*:(?P<secret>[^\s'"]+)@(?=[\w\[])"""),  # a URL's password
    re.compile(r"://(?P<secret>[\w.~-]{16,})@"),  # a token as a URL's user name
    re.compile(r"\bBearer (?P<secret>[\w.~+/=-]+)"),
    re.compile(r"\b(?P<secret>(?:sk-|hf_|gh[pousr]_|github_pat_|xox[bp]-|AKIA)[\w-]{16,})"),
    re.compile(
        rf"""{_SECRET_NAME}(?:\s*=|['"]\s*:)\s*(?!(?:True|False|None)\b)(?P<secret>{_VALUE})""", re.IGNORECASE
    ),
)


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Return `text` without the literal `secrets`, passwords in URLs, and values such as `api_key=...`."""
    for secret in secrets:
        text = text.replace(secret, REDACTED)
    for pattern in _SECRET_PATTERNS:
        text = pattern.sub(_redact_match, text)
    return text


def redact_argument(name: str, text: str) -> str:
    """Return what may be shown of `text`, which is the value of the argument `name`."""
    is_secret = re.fullmatch(_SECRET_NAME, name, re.IGNORECASE) and text not in ("True", "False", "None")
    return REDACTED if is_secret else redact_text(text)


def format_arguments(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Return the redacted `repr` of each value."""
    return {name: redact_argument(name, repr(value)) for name, value in arguments.items()}


def find_secrets(arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the credentials in `arguments`, longest first. An environment may repeat them in its errors."""
    secrets = set()
    for pattern in _SECRET_PATTERNS:
        for match in pattern.finditer(repr(dict(arguments))):
            quoted = re.findall(r"""(['"])(.*?)\1(?!:)""", match["secret"])
            secrets.update([text for _, text in quoted] or [match["secret"]])
    return tuple(sorted((text for text in secrets if len(text) >= _MIN_SECRET_LENGTH), key=len, reverse=True))


def _redact_match(match: re.Match[str]) -> str:
    start, stop = match.span("secret")
    return match.string[match.start() : start] + REDACTED + match.string[stop : match.end()]
