"""The HTML builder: one self-contained HTML page. All text that goes in is escaped."""

import base64
from collections.abc import Callable, Container, Iterable, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from surefoot.runs.charts import draw, line_style
from surefoot.runs.files import replace_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 1180px; margin: 2em auto;
       padding: 0 1em; background: #fff }
h1 { font-size: 1.6em; overflow-wrap: anywhere } h2 { font-size: 1.2em; margin-top: 1.8em }
p, small { color: #555 } .scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1em }
th, td { padding: .3em .9em; border-bottom: 1px solid #e4e4e4; text-align: right }
.summary td + td { white-space: nowrap }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
.charts { display: grid; gap: 1em; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)) }
.large { grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
figure { margin: 0; overflow-wrap: anywhere } figure svg { width: 100%; height: auto }
small { display: block } .video { display: inline-block; margin: 0 1em 1em 0 }
.video img { max-width: 100%; border: 1px solid #e4e4e4 }
.legend span { margin-right: 1.5em; display: inline-block }
.legend i { display: inline-block; width: 1.6em; margin-right: .4em; vertical-align: middle }
"""


class Drawing(NamedTuple):
    title: str
    note: str
    paint: Callable[["Axes"], None]


class Page:
    def __init__(self, title: str) -> None:
        self._title = escape(title)
        self._parts = [f"<h1>{self._title}</h1>"]

    def heading(self, text: str) -> None:
        self._parts.append(f"<h2>{escape(text)}</h2>")

    def paragraph(self, text: str) -> None:
        self._parts.append(f"<p>{escape(text)}</p>")

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[str]], *, wrap: bool = True
    ) -> None:
        def line(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        lines = [line("th", header), *(line("td", row) for row in rows)]
        classes = "scroll" if wrap else "scroll summary"
        self._parts.append(f'<div class="{classes}"><table>{"".join(lines)}</table></div>')

    def legend(self, names: Iterable[str], only: Container[str] | None = None) -> None:
        entries = (
            '<span><i style="border-top: 3px {} {}"></i>{}</span>'.format(
                *line_style(index), escape(name)
            )
            for index, name in enumerate(names)
            if only is None or name in only
        )
        self._parts.append(f'<p class="legend">{"".join(entries)}</p>')

    def drawings(
        self, drawings: Iterable[Drawing], *, large: bool = False, square: bool = False
    ) -> None:
        figures = (
            f"<figure><figcaption><b>{escape(title)}</b><small>{escape(note)}</small></figcaption>"
            f"{draw(paint, large=large, square=square)}</figure>"
            for title, note, paint in drawings
        )
        classes = "charts large" if large else "charts"
        self._parts.append(f'<div class="{classes}">{"".join(figures)}</div>')

    def animation(self, title: str, gif: bytes) -> None:
        source = f"data:image/gif;base64,{base64.b64encode(gif).decode()}"
        self._parts.append(
            f'<figure class="video"><figcaption><b>{escape(title)}</b></figcaption>'
            f'<img alt="A recorded episode" src="{source}"></figure>'
        )

    def extend(self, other: "Page") -> None:
        self._parts += other._parts

    def write(self, path: Path) -> None:
        head = (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{self._title}</title><style>{_CSS}</style><body>"
        )
        html = "\n".join([head, *self._parts, "</body></html>\n"])
        replace_file(path, html.encode(errors="replace"))
