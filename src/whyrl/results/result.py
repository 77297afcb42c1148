"""The methods that all results share: print, save, load, and export as data frames and figures.

`whyrl.reporting` is a higher layer, so this module imports it on use, and no other result module does.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from whyrl.io.files import write_atomically
from whyrl.io.output_directory import REPORT_FILE, RESULTS_FILE, TABLE_FILE, require_writable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from whyrl.reporting.document import Document

#: A function that writes one file to the path that it is given.
type FileWriter = Callable[[Path], object]


class PrintableResult:
    """A result that has a text form and a JSON form."""

    def __str__(self) -> str:
        return self._get_renderer().format_text(self)

    def to_json(self) -> dict[str, Any]:
        """Return the fields that `--json` prints and results.json holds."""
        return self._get_renderer().serialize_result(self)

    def _get_renderer(self) -> ModuleType:
        from whyrl.reporting.dispatch import get_renderer

        return get_renderer(type(self))


class Result(PrintableResult):
    """A result with a report. `print` gives its text, and a notebook shows its HTML page.

    Attributes:
        extra_files: The names of the files that `save` may write besides the report and the results.
    """

    extra_files: ClassVar[Sequence[str]] = ()

    def __str__(self) -> str:
        return self.to_document().to_text()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.to_document().title})"

    def _repr_html_(self) -> str:
        from whyrl.reporting.page import wrap_in_iframe

        return wrap_in_iframe(self.to_html())

    def to_document(self) -> Document:
        """Return the content from which the text, the HTML page and the figures are rendered."""
        # Not cached: video clips may receive their frames after the first `save`.
        return self._get_renderer().build_document(self)

    def to_html(self, command: str | None = None) -> str:
        """Return the report as an HTML page that needs no other file and no network.

        Args:
            command: The command line that reproduces the result, to show on the page.
        """
        from whyrl.reporting.page import render_page

        return render_page(self._build_report_data(command))

    def to_frame(self, table: str | None = None) -> DataFrame:
        """Return one list of `to_json` as a pandas data frame.

        Args:
            table: The key of the list, such as "episodes". A study also has "steps", with one row per
                step. Default: the result's main list.
        """
        from whyrl.reporting.frames import build_data_frame

        return build_data_frame(self.to_json(), table)

    def to_csv(self, path: str | PathLike[str], table: str | None = None) -> None:
        """Write `to_frame(table)` as CSV. Text that a spreadsheet would run as a formula is escaped.

        Args:
            path: The file to write.
            table: As in `to_frame`.
        """
        from whyrl.reporting.frames import write_csv

        frame = self.to_frame(table)
        with write_atomically(Path(path)) as temporary_path:
            write_csv(frame, temporary_path)

    def figures(self, episodes: int = 3) -> list[Figure]:
        """Return the report's charts as Matplotlib figures.

        Args:
            episodes: The number of episodes that get a timeline, in the report's order.
        """
        from whyrl.reporting.figures import draw_figures

        return draw_figures(self.to_document(), episodes)

    def save_gif(self, path: str | PathLike[str], episode: int = 0) -> None:
        """Write a GIF of a recorded episode beside its counterfactual.

        Args:
            path: The file to write.
            episode: The index of the episode in the report's order.
        """
        from whyrl.reporting.animation import write_gif

        write_gif(self.to_document(), episode, Path(path))

    def save(self, folder: str | PathLike[str], command: str | None = None) -> Path:
        """Write report.html, results.json, results.csv and the agent, if the result has one.

        Args:
            folder: The output directory. Only files that whyrl wrote are replaced.
            command: As in `to_html`.

        Returns:
            The path of the report.
        """
        from whyrl.reporting.frames import build_data_frame, write_csv, write_json

        directory = Path(folder)
        require_writable(directory, self.extra_files)
        kept_names = self._preserve_earlier_files(
            directory
        )  # first, because the JSON and the report list them
        fields = self.to_json()
        writers: dict[str, FileWriter] = {
            REPORT_FILE: lambda path: path.write_text(self.to_html(command), encoding="utf-8"),
            RESULTS_FILE: lambda path: write_json(fields, path),
            TABLE_FILE: lambda path: write_csv(build_data_frame(fields, None), path),
            **self._get_extra_writers(),
        }
        with ExitStack() as stack:  # no file is replaced until all are written
            for name, write in writers.items():
                write(stack.enter_context(write_atomically(directory / name)))
        # An extra file of an earlier result would be mistaken for this result's.
        for name in set(self.extra_files) - set(writers) - set(kept_names):
            (directory / name).unlink(missing_ok=True)
        return directory / REPORT_FILE

    def _preserve_earlier_files(self, directory: Path) -> Sequence[str]:
        """Return the names of the extra files in `directory` that `save` must not replace or delete."""
        return ()

    def _get_extra_writers(self) -> Mapping[str, FileWriter]:
        """Return a writer for each extra file that this result has, by file name."""
        return {}

    def _build_report_data(self, command: str | None) -> dict[str, Any]:
        from whyrl.reporting.storage import build_report_data

        return build_report_data(self.to_document(), command)


class SavedResult(Result):
    """A result that was read from an output directory.

    Args:
        fields: The content of results.json.
        report_data: The JSON that report.html embeds.
        document: The document in `report_data`.
    """

    def __init__(self, fields: dict[str, Any], report_data: dict[str, Any], document: Document) -> None:
        self._fields = fields
        self._report_data = report_data
        self._document = document

    def to_json(self) -> dict[str, Any]:
        return self._fields

    def to_document(self) -> Document:
        return self._document

    def _build_report_data(self, command: str | None) -> dict[str, Any]:
        return self._report_data


def load_result(folder: str | PathLike[str]) -> Result:
    """Open what a command or `save` wrote. Only the data is read: the page's scripts are not reused.

    Args:
        folder: The output directory, which holds results.json and report.html.
    """
    from whyrl.reporting.storage import read_report, read_results

    fields = read_results(Path(folder) / RESULTS_FILE)
    report_data, document = read_report(Path(folder) / REPORT_FILE)
    return SavedResult(fields, report_data, document)
