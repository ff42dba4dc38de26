"""A schedule as an SVG picture: one lane for each rank, with time from left to right."""

from collections.abc import Sequence

from stretto.overlap.pipeline.actions import Action, Kind
from stretto.overlap.pipeline.stages import Stage

OPENING = '<svg xmlns="http://www.w3.org/2000/svg" id="stretto-schedule"'
_LOOKS = {
    Kind.FORWARD: ("#3b78c4", "forward"),
    Kind.LOSS: ("#b3549c", "head and loss"),
    Kind.RECOMPUTE: ("#79b8d6", "forward again"),
    Kind.BACKWARD: ("#e0862b", "input gradient"),
    Kind.WEIGHTS: ("#4d9d6a", "weight gradients"),
}
_LEFT, _TOP, _LANE = 56, 26, 26  # pixels
_NARROWEST, _WIDEST, _PER_ACTION = 820, 20_000, 6


def drawing(actions: Sequence[Action], stages: Sequence[Stage], caption: str) -> str:
    """Each box has its unit's number. It is paler in a stage on the way back along the ranks."""
    ranks, end = max(stage.rank for stage in stages) + 1, max(action.end for action in actions)
    width = min(max(_PER_ACTION * len(actions) // ranks, _NARROWEST), _WIDEST)
    bottom = _TOP + ranks * _LANE
    shapes = ['<rect width="100%" height="100%" fill="white"/>', _text(_LEFT, 16, caption)]
    shapes += [_text(6, _TOP + rank * _LANE + 16, f"rank {rank}") for rank in range(ranks)]
    visits = [sum(other.rank == stage.rank for other in stages[:i]) for i, stage in enumerate(stages)]
    for kind, unit, stage, start, stop in actions:
        x, size = _LEFT + width * start / end, width * (stop - start) / end
        y, (colour, name) = _TOP + stages[stage].rank * _LANE, _LOOKS[kind]
        shapes.append(
            f'<rect x="{x:.1f}" y="{y}" width="{size:.1f}" height="{_LANE - 3}" fill="{colour}" '
            f'fill-opacity="{0.6 if visits[stage] % 2 else 1}" stroke="white" stroke-width=".5">'
            f"<title>{name}: unit {unit}, stage {stage}</title></rect>"
        )
        if size >= 6.5 * len(str(unit)):
            shapes.append(_text(x + size / 2, y + 16, str(unit), 'text-anchor="middle" font-size="10"'))
    used = {action.kind for action in actions}
    for i, (colour, name) in enumerate(look for kind, look in _LOOKS.items() if kind in used):
        shapes.append(
            f'<rect x="{_LEFT + 140 * i}" y="{bottom + 6}" width="12" height="12" fill="{colour}"/>'
        )
        shapes.append(_text(_LEFT + 140 * i + 17, bottom + 16, name))
    return (
        f'{OPENING} width="{_LEFT + width + 8}" height="{bottom + 26}" '
        'font-family="sans-serif" font-size="12">\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{text}</text>'
