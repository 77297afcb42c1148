import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language="python"):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_python_examples_run_in_order(page, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(examples(page))], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "sh")], ids=lambda page: page.name)
def test_a_pages_commands_run_in_order(page, run):
    for line in "".join(examples(page, "sh")).splitlines():
        assert run(*shlex.split(line)[1:]).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_moons_example_draws_its_figure(tmp_path):
    printed = subprocess.check_output([sys.executable, ROOT / "examples/moons.py"], cwd=tmp_path, text=True)
    assert float(re.search(r"agreement ([\d.]+)%", printed)[1]) > 97
    assert (tmp_path / "moons.png").stat().st_size > 10_000


def test_the_reference_is_current():
    tool = runpy.run_path(str(ROOT / "tools/reference.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["render_page"](), "run python tools/reference.py"
