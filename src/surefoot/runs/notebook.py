"""What a Jupyter notebook shows: a live progress bar, and a report inline."""

import sys
from html import escape
from pathlib import PosixPath


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookBar:
    """One output of the cell, which is replaced in place. It needs no widgets."""

    def __init__(self, label: str, fraction: float) -> None:
        self._label = label
        display = sys.modules["IPython"].display.display
        self._handle = display(self._bundle(fraction, ""), raw=True, display_id=True)

    def update(self, fraction: float, status: str) -> None:
        self._handle.update(self._bundle(fraction, status), raw=True)

    def _bundle(self, fraction: float, status: str) -> dict[str, str]:
        text, bar = f"{fraction:.0%}  {status}", f'<progress value="{fraction:.4f}"></progress>'
        html = f"<div>{escape(self._label)} {bar} {escape(text)}</div>"
        return {"text/html": html, "text/plain": f"{self._label}  {text}"}


class ReportPath(PosixPath):
    """The path of a report. A frame keeps the page's styles from the notebook's."""

    def _repr_html_(self) -> str | None:
        if self.suffix.lower() not in (".html", ".htm") or not self.is_file():
            return None
        page, style = escape(self.read_text("utf-8")), "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox srcdoc="{page}" style="{style}"></iframe>'

    def __repr__(self) -> str:
        return repr(PosixPath(self))
