"""What `explain` returns."""

import html
import os
from pathlib import Path

from .findings import Findings
from .page import as_page
from .text import as_text


class Report(Findings):
    """It prints as tables, and shows as a page in a notebook."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page that needs no other file."""
        Path(path).write_text(as_page(self), encoding="utf-8")

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 40em; border: 0; resize: vertical"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(as_page(self))}"></iframe>'
