"""A kernel's modelled time against the sequence length, beside its baseline's, as a picture."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

from tbe_ops.core.files import replacing

_LEFT, _RIGHT, _TOP, _BOTTOM = 90, 730, 76, 376
_LABEL_ROOM = 44  # between the middles of two labels under the picture


class Line(NamedTuple):
    label: str
    times: Sequence[float]  # µs, at each length
    style: str


class Curve(NamedTuple):
    axis: str
    lengths: Sequence[int]  # ascending
    lines: Sequence[Line]  # ours, then the baseline if there is one, then any others

    @property
    def ratios(self) -> list[float]:
        """The baseline's time over ours."""
        return [b / a for line in self.lines[1:2] for a, b in zip(self.lines[0].times, line.times, strict=True)]


def curve_of(axis: str, lengths: Sequence[int], reports: Sequence[Mapping[str, Any]]) -> Curve:
    """The baseline is the unfused pair or, for a kernel that has none, the time that memory needs for its tensors."""

    def column(key: str) -> list[float]:
        return [report[key] for report in reports] if all(report.get(key) for report in reports) else []

    ours, baseline = column("modelled_us"), 'stroke="#c2570c" stroke-dasharray="7 4"'
    at_bandwidth = [share * time for share, time in zip(column("bandwidth_utilisation"), ours, strict=False)]
    lines = [
        Line("This kernel", ours, 'stroke="#00798c"'),
        Line("Unfused pair", column("unfused_us"), baseline),
        Line("At full memory bandwidth", [] if column("unfused_us") else at_bandwidth, baseline),
        Line("If the cores do not overlap", column("no_overlap_us"), 'stroke="#6c757d" stroke-dasharray="2 4"'),
    ]
    return Curve(axis, lengths, [line for line in lines if line.times])


def write_curve(curve: Curve, title: str, path: Path) -> None:
    """An SVG with logarithmic axes. It brings its own background, so that it reads on a dark page too."""
    times = [time for line in curve.lines for time in line.times]
    ticks = _ticks(min(times), max(times))
    x_of = _scale(curve.lengths[0], curve.lengths[-1], _LEFT + 20, _RIGHT - 20)
    y_of = _scale(ticks[0], ticks[-1], _BOTTOM, _TOP)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_RIGHT + 24} {_BOTTOM + 70}" font-family="sans-serif" '
        f'font-size="12" fill="#24292f"><title>{escape(title)}</title>',
        '<rect width="100%" height="100%" rx="8" fill="white"/>',
        f'<text x="{_LEFT}" y="26" font-size="14" font-weight="bold">{escape(title)}</text>',
        _text(_LEFT - 8, _BOTTOM + 20, curve.axis, "end"),
    ]
    for tick in ticks:
        parts.append(f'<path d="M{_LEFT} {y_of(tick):.1f}H{_RIGHT}" stroke="#e3e6ea"/>')
        parts.append(_text(_LEFT - 8, y_of(tick) + 4, f"{tick:,.10g} µs", "end"))

    ratios, taken = curve.ratios, -math.inf
    for index, length in enumerate(curve.lengths):
        if (x := x_of(length)) - taken >= _LABEL_ROOM:
            parts.append(f'<path d="M{x:.1f} {_TOP}V{_BOTTOM + 5}" stroke="#e3e6ea"/>')
            parts.append(_text(x, _BOTTOM + 20, f"{length:,}"))
            parts += [_text(x, _BOTTOM + 38, f"{ratio:.2f}") for ratio in ratios[index : index + 1]]
            taken = x
    if ratios:
        parts.append(_text(_LEFT - 8, _BOTTOM + 38, "Ratio", "end"))
        parts.append(_text(_LEFT, _BOTTOM + 58, "The ratio is the dashed line's time over this kernel's.", "start"))

    for index, line in reversed(list(enumerate(curve.lines))):  # ours is drawn last, on top
        points = [
            f"{x_of(length):.1f} {y_of(time):.1f}" for length, time in zip(curve.lengths, line.times, strict=True)
        ]
        left = _LEFT + 200 * index
        parts += [
            f'<g {line.style} fill="none" stroke-width="2"><path d="M{"L".join(points)}M{left} 50h28"/>',
            *(f'<circle transform="translate({at})" r="2.5" fill="white" stroke-dasharray="none"/>' for at in points),
            f"</g>{_text(left + 34, 54, line.label, 'start')}",
        ]
    with replacing(path) as draft:
        draft.write_text("\n".join([*parts, "</svg>\n"]), encoding="utf-8")


def _ticks(least: float, most: float) -> list[float]:
    """Round numbers from at most `least` to above `most`."""
    steps = (1, 2, 5) if most / least < 1000 else (1,)
    powers = range(math.floor(math.log10(least)) - 1, math.floor(math.log10(most)) + 2)
    ticks = [step * 10.0**power for power in powers for step in steps]
    return ticks[sum(tick <= least for tick in ticks) - 1 : sum(tick <= most for tick in ticks) + 1]


def _scale(least: float, most: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (end - start) * math.log(value / least) / math.log(most / least)


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
