"""The versioned formats of results.json and of the data that report.html embeds."""

import json
import re
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from whyrl.io.files import Format, wrap_read_errors
from whyrl.reporting.document import Document, to_json_value

RESULTS_FORMAT = Format("whyrl-results", 2)
REPORT_FORMAT = Format("whyrl-report", 2)
_LISTED_PACKAGES = ("whyrl", "gymnasium", "numpy", "torch", "scikit-learn")
_EMBEDDED_DATA = re.compile(rb'<script id="data" type="application/json">(.*?)</script>')


def build_report_data(document: Document, command: str | None) -> dict[str, Any]:
    """Return the JSON that a page embeds.

    Args:
        document: The content of the report.
        command: The command line that reproduces it, if there is one.
    """
    return REPORT_FORMAT.build_header(
        command=command, versions=_get_installed_versions(), document=to_json_value(document)
    )


def read_results(path: Path) -> dict[str, Any]:
    """Return the fields of the results.json at `path`."""
    with wrap_read_errors(path, "whyrl's results"):
        fields = json.loads(path.read_bytes())
        RESULTS_FORMAT.check(fields, path)
        return fields


def read_report(path: Path) -> tuple[dict[str, Any], Document]:
    """Return the JSON that the report.html at `path` embeds, and the document in that JSON."""
    with wrap_read_errors(path, "a whyrl report"):
        match = _EMBEDDED_DATA.search(path.read_bytes())
        report_data = json.loads(match[1]) if match else {}
        REPORT_FORMAT.check(report_data, path)
        return report_data, Document.from_json(report_data["document"])


def _get_installed_versions() -> dict[str, str]:
    versions = {}
    for name in _LISTED_PACKAGES:
        if distribution := next(iter(distributions(name=name)), None):
            versions[name] = distribution.version
    return versions
