"""The HTML around the data."""

import base64
import hashlib
import html
from pathlib import Path

from tirx_prof.report.page.packing import Data, encode

_SCRIPTS = (
    *("dom", "plot", "tracks", "paint", "timeline", "occupancy", "units", "source", "tables"),
    "findings",
    *("program", "kernel", "main"),
)


def document(content: Data) -> str:
    """A page that may run its own script and style, and may load nothing."""
    style = _asset("page.css")
    script = "".join(['"use strict";\n', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    policy = (
        f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'; "
        "base-uri 'none'; form-action 'none'"
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>tirx-prof</title>
<style>{style}</style>
</head>
<body>
<noscript>This report needs JavaScript. It loads nothing from the network.</noscript>
<script type="application/json" id="data">{encode(content)}</script>
<script>{script}</script>
</body>
</html>
"""


def framed(page: str) -> str:
    """The page as a part of another, whose scripts and styles it neither sees nor disturbs."""
    quoted = html.escape(page, quote=False).replace("'", "&#39;")
    return (
        '<iframe title="tirx-prof report" sandbox="allow-scripts" '
        f"style=\"width: 100%; height: 720px; border: 1px solid #8884\" srcdoc='{quoted}'></iframe>"
    )


def _asset(name: str) -> str:
    return (Path(__file__).with_name("assets") / name).read_text(encoding="utf-8")


def _digest(content: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}"
