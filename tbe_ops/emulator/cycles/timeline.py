"""One core's instructions over time, as a picture and as a trace for Perfetto."""

import json
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import numpy as np

from tbe_ops.core.files import replacing
from tbe_ops.emulator.cycles.model import ModelledLaunch

_COLUMNS, _LEFT, _TOP, _ROW, _TICKS = 800, 110, 36, 30, 5
_COLOURS = {"M": "#d1495b", "V": "#00798c", "S": "#6c757d"}
_COPY_COLOUR = "#edae49"


def _pipes(timing: ModelledLaunch) -> list[str]:
    return sorted({event.pipe for event in timing.events})


def occupancy(timing: ModelledLaunch, pipe: str, columns: int) -> np.ndarray:
    """The share of each of `columns` equal slices of the run in which the pipe is occupied."""
    spans = np.array([(event.start, event.end) for event in timing.events if event.pipe == pipe])
    lengths = spans[:, 1] - spans[:, 0]
    so_far = np.stack([lengths.cumsum() - lengths, lengths.cumsum()], axis=1)
    edges = np.linspace(0, max(event.end for event in timing.events), columns + 1)
    return np.diff(np.interp(edges, spans.ravel(), so_far.ravel())) / edges[1]


def write_picture(timing: ModelledLaunch, title: str, path: Path) -> None:
    """An SVG with a row for each pipe, as high as the pipe is occupied."""
    pipes = _pipes(timing)
    bottom = _TOP + _ROW * len(pipes)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_LEFT + _COLUMNS + 60} {bottom + 24}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="20" font-weight="bold">{escape(title)}</text>',
    ]
    height = _ROW - 6
    for row, pipe in enumerate(pipes):
        base = _TOP + _ROW * row + height
        steps = "".join(f"V{base - height * share:.1f}h1" for share in occupancy(timing, pipe, _COLUMNS))
        parts += [
            f'<text x="{_LEFT - 8}" y="{base - 8}" text-anchor="end">{pipe}</text>',
            f'<rect x="{_LEFT}" y="{base - height}" width="{_COLUMNS}" height="{height}" fill="#f1f1f1"/>',
            f'<path d="M{_LEFT} {base}{steps}V{base}z" fill="{_COLOURS.get(pipe.split()[-1], _COPY_COLOUR)}"/>',
        ]
    total_us = max(event.end for event in timing.events) / timing.chip.clock_mhz
    for tick in range(_TICKS + 1):
        x, time = _LEFT + _COLUMNS * tick // _TICKS, total_us * tick / _TICKS
        parts.append(f'<text x="{x}" y="{bottom + 12}" text-anchor="middle">{time:.1f} µs</text>')
    _write(path, "\n".join([*parts, "</svg>\n"]))


def write_trace(timing: ModelledLaunch, title: str, path: Path) -> None:
    """Chrome's trace format, with a track for each pipe. A run of one call without a gap is one slice."""
    tracks = {pipe: number for number, pipe in enumerate(_pipes(timing), 1)}
    records: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}]
    records += [
        {"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": pipe}}
        for pipe, number in tracks.items()
    ]
    last: dict[str, tuple[object, int, dict[str, Any]]] = {}
    for pipe, start, end, form in timing.events:
        # Whole nanoseconds, or rounding would make neighbours overlap.
        start_ns, end_ns = (round(1000 * cycles / timing.chip.clock_mhz) for cycles in (start, end))
        if pipe in last and last[pipe][:2] == (form.call, start_ns):
            record = last[pipe][2]
        else:
            file, line = form.call.location
            record = {"ph": "X", "pid": 1, "tid": tracks[pipe], "name": form.call.name, "ts": start_ns / 1000}
            record["cat"] = f"{Path(file).name}:{line}"
            records.append(record)
        record["dur"] = round(end_ns / 1000 - record["ts"], 3)
        last[pipe] = form.call, end_ns, record
    _write(path, json.dumps({"traceEvents": records, "displayTimeUnit": "ns"}, separators=(",", ":")))


def _write(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
