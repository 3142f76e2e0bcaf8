"""Renders the sources of a translation's guards with Graphviz."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path

from sot.diagnostics import events

_FORMATS = (".png", ".svg")
_MAX_LABEL_LENGTH = 60
_file_counter = itertools.count(1)


def render_sources(sources: events.SourceGraph, path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"path must end in {' or '.join(_FORMATS)}, not {path.name!r}")
    if shutil.which("dot") is None:
        raise FileNotFoundError("`dot` is not on PATH: install Graphviz")
    lines = ["digraph {", "rankdir=LR", "node [shape=box, fontname=monospace, fontsize=10]"]
    lines += [f"{index} [label={_quote_label(name)}]" for index, name in enumerate(sources.names)]
    lines += [
        f"{a} -> {b} [label={_quote_label(step)}, fontsize=9]" for a, b, step in sources.edges
    ]
    command = ["dot", f"-T{path.suffix[1:].lower()}"]
    graph = "\n".join([*lines, "}"]).encode()
    path.write_bytes(subprocess.run(command, input=graph, capture_output=True, check=True).stdout)


def _quote_label(text: str) -> str:
    """Return `text` as a DOT string, escaping the backslashes and entities that Graphviz
    interprets."""
    escaped = repr(text[-_MAX_LABEL_LENGTH:])[1:-1].replace("\\'", "'")
    return '"' + escaped.replace("\\", "\\\\").replace("&", "&amp;").replace('"', '\\"') + '"'


def render_event(output_directory: Path, event: events.Event) -> None:
    """Render a source graph `event` into `output_directory`, for SHOW_TRACKERS. Warns on
    failure."""
    if isinstance(event, events.SourceGraph):
        name = re.sub(r"\W+", "", event.location.function)[:_MAX_LABEL_LENGTH]
        try:
            output_directory.mkdir(parents=True, exist_ok=True)
            render_sources(
                event, output_directory / f"{name}-{os.getpid()}-{next(_file_counter)}.svg"
            )
        except (OSError, subprocess.CalledProcessError) as error:
            warnings.warn(f"SHOW_TRACKERS: {error}", stacklevel=1)
