"""Results that are plain data, and that also print and show in a notebook."""

from __future__ import annotations

import html
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._command import run


@dataclass
class Query:
    """A subcommand with its flags, its operands and its standard input."""

    flags: list[str]
    operands: list[str]
    text: str = ""

    def run(self, flag: str, variables: Mapping[str, str] = {}) -> str:
        return run([*self.flags, flag, "--", *self.operands], self.text, variables)

    def report(self) -> Report:
        with tempfile.NamedTemporaryFile("r", encoding="utf-8") as text:
            values = json.loads(self.run("--json", {"RINGWRIGHT_TEXT_FILE": text.name}))
            return Report(values, text.read(), self)

    def page(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "report.html")
            self.run(f"--html={path}")
            return path.read_text(encoding="utf-8")


class Report(dict[str, Any]):
    """The keys of the command's JSON. `print` shows its text, and a notebook shows it as HTML."""

    def __init__(self, values: Mapping[str, Any], text: str, query: Query) -> None:
        super().__init__(values)
        self._text = text
        self._query = query
        self._page: str | None = None

    def __str__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        if self._query.flags[0] != "sim":
            return f"<pre>{html.escape(self._text)}</pre>"
        # The plots take further simulations, so the page is made only when it is shown.
        self._page = self._page or self._query.page()
        style = "width: 100%; height: 40em; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self._page)}"></iframe>'


class Rows(list[dict[str, Any]]):
    """A flat record for each run of a sweep. `report` has all that the JSON has."""

    def __init__(self, records: Iterable[dict[str, Any]], report: Report) -> None:
        super().__init__(records)
        self.report = report

    def __str__(self) -> str:
        return str(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested keys are joined by dots, and lists are left out."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        elif not isinstance(value, list):
            yield prefix + key, value
