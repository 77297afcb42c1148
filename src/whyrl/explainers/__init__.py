"""Methods that rank the steps of an episode by importance, and the registry that creates them by name.

To add a method, write a subclass of `Explainer` in a new module of this package, and add it to `METHODS`.
"""

import inspect
from difflib import get_close_matches
from importlib import import_module
from typing import Any, NamedTuple

from whyrl.core.errors import InputError, needs_extra, require_choice
from whyrl.explainers.base import Explainer


class Registration(NamedTuple):
    """The location of an explainer's class, which is imported on first use.

    Attributes:
        module: The module in this package.
        class_name: The `Explainer` subclass in that module.
        extra: The extra that installs what the module imports, or None if the core suffices.
        is_benchmarked: Whether `bench` includes the method by default.
    """

    module: str
    class_name: str
    extra: str | None = None
    is_benchmarked: bool = True


METHODS = {
    "effect": Registration("effect", "Effect"),
    "exhaustive": Registration("exhaustive", "Exhaustive"),
    "imagined": Registration("imagined", "Imagined", "torch"),
    "logs": Registration("from_logs", "FromLogs", "torch", is_benchmarked=False),  # "imagined" or "airs"
    "airs": Registration("airs", "AIRS", "torch"),
    "gradient": Registration("gradients", "VanillaGradient", "torch"),
    "integrated-gradients": Registration("gradients", "IntegratedGradients", "torch"),
    "smoothgrad": Registration("gradients", "SmoothGrad", "torch"),
    "attention": Registration("attention", "Attention", "torch"),
    "linear": Registration("linear", "Linear", "torch"),
    "pca-linear": Registration("pca_linear", "PCALinear"),
    "highlights": Registration("values", "Highlights"),
    "trust": Registration("values", "Trust"),
    "rudder": Registration("rudder", "RUDDER", "torch"),
    "mask": Registration("mask", "StateMask", "sb3"),
}
#: The methods that `bench` compares by default.
BENCHMARK_METHODS = tuple(name for name, registration in METHODS.items() if registration.is_benchmarked)


def load_explainer_class(method: str) -> type[Explainer]:
    """Import and return the class that is registered as `method`."""
    require_choice("method", method, METHODS)
    registration = METHODS[method]
    module_name = f"{__name__}.{registration.module}"
    if registration.extra is None:
        return getattr(import_module(module_name), registration.class_name)
    with needs_extra(registration.extra, f"The {method} method"):
        return getattr(import_module(module_name), registration.class_name)


def explainer(method: str, **settings: Any) -> Explainer:
    """Create an explainer by name.

    Args:
        method: A name that `whyrl bench` lists, such as "effect", "airs" or "trust".
        **settings: Keyword arguments of that method's class. Every method takes `window` and `random_state`.

    Raises:
        InputError: If `method` or a setting is unknown, or the method needs a library that is not installed.
    """
    explainer_class = load_explainer_class(method)
    valid_names = list(inspect.signature(explainer_class).parameters)
    for name in settings:
        if name not in valid_names:
            matches = get_close_matches(name, valid_names, n=1)
            suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
            raise InputError(
                f"The {method} method has no setting {name!r}.{suggestion} "
                f"Its settings are {', '.join(valid_names)}."
            )
    return explainer_class(**settings)
