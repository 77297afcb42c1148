"""Checks that an optional dependency is installed, before a command starts its work."""

from importlib.util import find_spec

from whyrl.core.errors import needs_extra, require_choice
from whyrl.explainers import METHODS

_MODULES_BY_EXTRA = {"torch": ("torch",), "sb3": ("torch", "stable_baselines3", "sb3_contrib")}


def require_extra(extra: str, purpose: str) -> None:
    """Raise InputError with the install command if `extra`, which `purpose` needs, is not installed.

    The libraries are located and not imported, which would take seconds.
    """
    with needs_extra(extra, purpose):
        for module_name in _MODULES_BY_EXTRA[extra]:
            if find_spec(module_name) is None:
                raise ModuleNotFoundError(f"No module named {module_name!r}", name=module_name)


def require_explainer(method: str) -> None:
    """Raise InputError unless `method` names an explainer whose extra, if it has one, is installed."""
    require_choice("method", method, METHODS)
    if extra := METHODS[method].extra:
        require_extra(extra, f"The {method} method")
