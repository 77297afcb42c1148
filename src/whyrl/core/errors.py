"""The errors that whyrl raises for invalid input, and shared parameter validation."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral

from whyrl.core.redaction import redact_text

MAX_EPISODES = 1_000_000  # in one run


class InputError(ValueError):
    """Something the user supplied cannot be used. The message names the cause and the remedy.

    A message names a parameter in backticks, as in `layers` or `frame_stack=4`. The command line prints
    those as flags.
    """


class ReplayError(InputError):
    """A second run of an episode did not match its recording, so its branches are not valid."""

    def __init__(self, message: str, digest: bytes | None = None) -> None:
        """`digest` is the `Episode.digest` of the episode that diverged."""
        super().__init__(message)
        self.digest = digest


def describe_exception(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """Return another library's exception as one short line, without `secrets` or other credentials."""
    text = " ".join(redact_text(str(error)[:10_000], secrets).split())
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise InputError unless the parameter `name` has an integer `value` of at least `minimum`."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(
            f"{_format_parameter(name)} must be an integer of at least {minimum}, not {value!r}."
        )


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise InputError unless the parameter `name` has a `value` among `choices`."""
    if value not in choices:
        raise InputError(f"{_format_parameter(name)} must be one of {', '.join(choices)}, not {value!r}.")


def _format_parameter(name: str) -> str:
    """Return `name` in backticks, unless it is a phrase or is already quoted."""
    return f"`{name}`" if name.isidentifier() and name.islower() else name


@contextmanager
def needs_extra(extra: str, feature: str, no_deps_package: str = "") -> Iterator[None]:
    """Convert a failed import in the block to an InputError that gives the install command.

    Args:
        extra: The extra that installs the imported packages.
        feature: What needs them, as the subject of the message.
        no_deps_package: A package that no extra can list, since this Python cannot meet its requirements.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        command = f'pip install ".[{extra}]"'
        if no_deps_package:
            command += f" && pip install --no-deps --ignore-requires-python {no_deps_package}"
        raise InputError(
            f"{feature} cannot run without {error.name}. In whyrl's source directory, run: {command}"
        ) from error
