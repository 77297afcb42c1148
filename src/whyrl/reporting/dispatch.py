"""Finds the module that renders a result.

A renderer module defines `serialize_result(result)`, and `build_document(result)` if the result has a report
or else `format_text(result)`.
"""

from importlib import import_module
from types import ModuleType

#: The renderer of each result class. They are imported on use, so that a command loads only its own.
_RENDERER_MODULES = {
    "Audit": "whyrl.reporting.audit",
    "Check": "whyrl.reporting.check",
    "Comparison": "whyrl.reporting.comparison",
    "Distillation": "whyrl.reporting.distillation",
    "ExplainerBenchmarkResult": "whyrl.reporting.explainer_benchmark",
    "RepairResult": "whyrl.reporting.repair",
    "Study": "whyrl.reporting.study",
    "SurrogateBenchmarkResult": "whyrl.reporting.surrogate_benchmark",
}


def get_renderer(result_type: type) -> ModuleType:
    """Return the renderer module of `result_type`, or of its nearest base class that has one."""
    for base in result_type.__mro__:
        if base.__name__ in _RENDERER_MODULES:
            return import_module(_RENDERER_MODULES[base.__name__])
    raise TypeError(f"No renderer is registered for {result_type.__name__} in {__name__}.")
