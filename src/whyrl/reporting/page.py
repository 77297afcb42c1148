"""Renders the HTML page. Every value is escaped, so that a user's names cannot become markup."""

import html
from collections.abc import Mapping
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs


def render_page(report_data: Mapping[str, Any]) -> str:
    """Return a self-contained HTML page.

    Args:
        report_data: From `storage.build_report_data`. The page embeds it, for its scripts and `load_result`.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("whyrl.reporting"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    template = environment.get_template("page.html")
    return template.render(plotly=get_plotlyjs(), report_data=report_data, **report_data["document"])


def wrap_in_iframe(page: str) -> str:
    """Return the HTML `page` inside a sandboxed iframe, for a notebook."""
    return (
        f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(page)}" '
        'style="width:100%;height:48rem;border:0"></iframe>'
    )
