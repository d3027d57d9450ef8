"""Pieces of HTML, for reports, notebooks and the status page. A plain `str` is always escaped."""

from collections.abc import Iterable, Sequence
from html import escape

# Every rule names the class `paceline`, so that none reaches the notebook around it. Colours are
# inherited or translucent, which suits a light theme and a dark one.
_STYLE = """
.paceline { line-height: 1.5; max-width: 72rem }
.paceline p { max-width: 52rem; margin: .6em 0; overflow-wrap: anywhere }
.paceline h2 { margin: 2em 0 .4em; font-size: 1.25em; font-weight: 600 }
.paceline h3 { margin: 1.4em 0 .3em; font-size: 1.05em; overflow-wrap: anywhere }
.paceline .answer { font-size: 1.15em }
.paceline .note, .paceline small { opacity: .75; font-size: .9em; font-weight: 400 }
.paceline small { display: block }
.paceline .charts { display: grid; gap: 1em 1.5em; margin: .8em 0;
  grid-template-columns: repeat(auto-fill, minmax(min(19rem, 100%), 1fr)) }
.paceline .wide { grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)) }
.paceline figure { margin: 0; display: grid; align-content: space-between }
.paceline figcaption { font-weight: 600; overflow-wrap: anywhere }
.paceline svg { width: 100%; height: auto; stroke-linejoin: round }
.paceline svg text { fill: currentColor; font-family: inherit !important }
.paceline .table { overflow-x: auto; margin: .8em 0 }
.paceline .table table { margin: 0; border-collapse: collapse; table-layout: auto;
  font-size: inherit; font-variant-numeric: tabular-nums }
.paceline .table :is(th, td) { padding: .3em 1.5em .3em 0; text-align: left; vertical-align: top;
  border-bottom: 1px solid #8884; max-width: 32em; overflow-wrap: break-word }
.paceline .table table tbody tr { background: none }
.paceline .swatch { display: inline-block; height: .75em; margin-right: .4em; border-radius: 2px }
@media (max-width: 40rem) {
  .paceline .table :is(table, tbody, tr) { display: block }
  .paceline .table tr { padding: .5em 0; border-bottom: 1px solid #8884 }
  .paceline .table td { display: block; padding: 0 0 0 40%; border: 0; max-width: none;
    overflow-wrap: anywhere }
  .paceline .table td::before { content: attr(data-column); opacity: .75;
    float: left; width: 62%; margin-left: -66.6% }
  .paceline .table td::after { content: ""; display: block; clear: both }
  .paceline .table :is(thead, td:empty) { display: none }
}
"""


class Html(str):
    """Text that is markup already, and so is not escaped again."""

    __slots__ = ()


def joined(*parts: str) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(part) for part in parts))


def paragraph(*parts: str, kind: str = "text") -> Html:
    """`kind` may be "answer", for large print, or "note", for small print."""
    return Html(f'<p class="{kind}">{joined(*parts)}</p>')


def heading(*parts: str, level: int = 2) -> Html:
    return Html(f"<h{level}>{joined(*parts)}</h{level}>")


def strong(*parts: str) -> Html:
    return Html(f"<strong>{joined(*parts)}</strong>")


def swatch(colour: str, width: float = 0.75) -> Html:
    """A patch of colour, `width` ems wide."""
    return Html(f'<span class="swatch" style="background:{colour};width:{width:.2f}em"></span>')


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    """On a narrow screen each row becomes a list, in which every cell has its column's name."""
    names = [escape(name) for name in header]
    lines = []
    for row in rows:
        cells = zip(names, map(joined, row), strict=True)
        lines.append("".join(f'<td data-column="{name}">{cell}</td>' for name, cell in cells))
    head = "".join(f"<th>{name}</th>" for name in names)
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    content = f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody>"
    return Html(f'<div class="table"><table>{content}</table></div>')


def charts(*figures: str, wide: bool = True) -> Html:
    """Figures from chart.py, side by side as far as they fit."""
    return Html(f'<div class="charts{" wide" if wide else ""}">{"".join(figures)}</div>')


def document(title: str, body: str) -> str:
    """A whole page around what `scoped` returns."""
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(title)}</title><style>
:root {{ color-scheme: light dark; font: 15px system-ui, sans-serif }}
body {{ max-width: 72rem; margin: 2rem auto; padding: 0 1rem }}
</style>
{body}
</html>
"""


def scoped(*parts: str) -> str:
    """Pieces of HTML in one block with their styles, as `_repr_html_` returns it."""
    # The further classes keep a notebook's MathJax from reading a user's `$` as mathematics.
    classes = "paceline tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><style>{_STYLE}</style>{"".join(parts)}</div>'
