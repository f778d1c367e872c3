"""What the page needs from us: each panel's script and styles, and plotly.js."""

import gzip
import re
import threading
from importlib.resources import files
from pathlib import Path

import traitlets

from workbench._notebook.panels.delivery import Widget

_HERE = Path(__file__).parent
_IMPORT = re.compile(r'^import \{[^}]*\} from "(\./[\w/]+\.js)";$', re.MULTILINE)
_CSS_IMPORT = re.compile(r'^@import "(\./[\w/]+\.css)";$', re.MULTILINE)


def script(name: str) -> str:
    """`NAME.js` with its relative imports joined in, since a page cannot fetch them.

    The modules end up in one scope, so their top-level names must differ.
    """
    joined: set[Path] = set()

    def join(path: Path) -> str:
        if path in joined:
            return ""
        joined.add(path)
        return _IMPORT.sub(lambda found: join(path.parent / found[1]), path.read_text("utf-8"))

    return join(_HERE / f"{name}.js")


def styles(name: str) -> str:
    """The design system, then `NAME.css` if the panel has one, with its imports joined in."""
    sheets = [_HERE / "shared" / "design.css", _HERE / f"{name}.css"]
    text = "\n".join(sheet.read_text("utf-8") for sheet in sheets if sheet.exists())
    return _CSS_IMPORT.sub(lambda found: (_HERE / found[1]).read_text("utf-8"), text)


def reminder(panel_id: str) -> str:
    """The HTML that goes before a panel, and shows only if the panel's kernel is gone."""
    text = "Run this cell to show its panel. A panel needs the kernel that made it."
    style = (_HERE / "reminder.css").read_text("utf-8")
    attributes = f'class="wb-reminder" data-wb-panel="{panel_id}" hidden'
    return f"<style>{style}</style><div {attributes}>{text}</div>"


class _Plotly(Widget):
    """Holds plotly.js for every chart of a kernel; never displayed.

    As widget state it reaches each page once, a reloaded one too, and the page need not ask
    for it: a question would wait until the running cell ends.
    """

    _esm = "export default {};"
    gzipped = traitlets.Bytes().tag(sync=True)


_plotly: _Plotly | None = None
_plotly_lock = threading.Lock()


def plotly_reference() -> str:
    """Send plotly.js if this kernel has not yet, and say where the page finds it."""
    global _plotly
    with _plotly_lock:
        if _plotly is None or not _plotly._is_reachable:
            source = files("plotly").joinpath("package_data/plotly.min.js").read_bytes()
            _plotly = _Plotly(gzipped=gzip.compress(source, compresslevel=1))
        return f"anywidget:{_plotly.model_id}"
