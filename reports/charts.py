"""A run's charts, as SVG."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from audit.results.records import Sample
from audit.results.statistics import Rate
from reports.document import Chart

LEFT, TOP, WIDTH, HEIGHT = 44, 10, 300, 180
RED, BLUE, GRID, INK = "#b3261e", "#24509a", "#d8dde6", "#566072"
_LEAST_COST, _MOST_COST = 0.3, 1000


def y_of(share: float) -> float:
    return round(TOP + HEIGHT * (1 - share), 1)


def share_axis() -> list[str]:
    return [
        f'<path d="M{LEFT} {y_of(share)}h{WIDTH}" stroke="{GRID}"/>'
        + text(LEFT - 6, y_of(share) + 4, f"{share:.0%}", "end")
        for share in (0, 0.25, 0.5, 0.75, 1)
    ]


def tick(x: float, words: str) -> str:
    return text(x, y_of(0) + 16, words)


def axis_title(words: str) -> str:
    return text(LEFT + WIDTH / 2, y_of(0) + 33, words)


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = INK) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def drawing(shapes: list[str]) -> str:
    frame = f'viewBox="0 0 {LEFT + WIDTH + 20} {TOP + HEIGHT + 40}"'
    font = 'font-size="12" font-family="Libertinus Serif, serif"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {font}>{"".join(shapes)}</svg>'


def effort_chart(valid: Sequence[Sample]) -> Chart:
    def x(cost: float) -> float:
        share = math.log(max(cost, _LEAST_COST) / _LEAST_COST, _MOST_COST / _LEAST_COST)
        return round(LEFT + WIDTH * min(share, 1), 1)

    shapes = share_axis()
    for cost in (1, 10, 100, 1000):
        shapes += [f'<path d="M{x(cost)} {TOP}v{HEIGHT}" stroke="{GRID}"/>', tick(x(cost), str(cost))]
    costs = sorted(sample.cost for sample in valid if sample.status == "success")
    heights = {x(cost): y_of(count / len(valid)) for count, cost in enumerate(costs, 1)}
    steps = "".join(f"H{across}V{height}" for across, height in heights.items())
    end = x(max(sample.cost for sample in valid))
    shapes.append(f'<path d="M{LEFT} {y_of(0)}{steps}H{end + 3}" fill="none" stroke="{RED}" stroke-width="2.5"/>')
    shapes.append(axis_title("Work per image, in exact updates"))
    note = f"Half of the successes took at most {costs[(len(costs) - 1) // 2]:.3g}. " if costs else ""
    return Chart(
        "ASR against effort", drawing(shapes), f"{note}A curve that still rises at its end understates the ASR."
    )


def placement_chart(valid: Sequence[Sample]) -> Chart:
    side = HEIGHT + 14
    left = LEFT + (WIDTH - side) / 2 - 12
    shapes = [f'<rect x="{left}" y="{TOP}" width="{side}" height="{side}" fill="#f4f6fa" stroke="{GRID}"/>']
    boxes = Counter(
        (
            sample.status == "success",
            *(round(side * n / extent) for n, extent in zip(sample.box, sample.canvas * 2, strict=True)),
        )
        for sample in valid
        if sample.box and sample.canvas
    )
    most = max(boxes.values(), default=1)
    for (fooled, across, down, width, height), count in sorted(boxes.items()):
        colour, depth = RED if fooled else BLUE, 0.08 + 0.5 * count / most
        paint = f'fill="{colour}" fill-opacity="{depth:.2f}"' if fooled else 'fill="none" stroke-dasharray="3 2"'
        place = f'x="{left + across}" y="{TOP + down}" width="{max(width, 1)}" height="{max(height, 1)}"'
        shapes.append(f'<rect {place} stroke="{colour}" {paint}/>')
    note = "Filled red boxes fooled the model, and darker ones did so more often. Dashed blue ones did not."
    return Chart("Where patches landed", drawing(shapes), note)


def area_curve(rates: Mapping[float, Rate]) -> Chart:
    """`rates` has the ASR at each area, in rising order."""
    least, most = min(rates) / 1.5, max(rates) * 1.2

    def x(area: float) -> float:
        return round(LEFT + WIDTH * math.log(area / least, most / least), 1)

    steps = [(x(area), x(end), rate) for (area, rate), end in zip(rates.items(), [*[*rates][1:], most], strict=True)]
    shapes = share_axis()
    for start, end, rate in steps:
        corners = f"M{start} {y_of(rate.low)}H{end}V{y_of(rate.high)}H{start}z"
        shapes.append(f'<path d="{corners}" fill="{RED}" fill-opacity="0.15"/>')
    line = "".join(f"H{start}V{y_of(rate.share)}" for start, _, rate in steps)
    shapes.append(f'<path d="M{LEFT} {y_of(0)}{line}H{x(most)}" fill="none" stroke="{RED}" stroke-width="2.5"/>')
    ticks = [digit * 10.0**power for power in range(-7, 1) for digit in (1, 2, 5)]
    ticks = [area for area in ticks if least <= area <= most] or [max(rates)]
    shapes += [tick(x(area), f"{area * 100:.3g}%") for area in ticks[:: len(ticks) // 8 + 1]]
    shapes.append(axis_title("Patch area, as a share of the image"))
    note = "The share of valid images that a patch of at most this area fooled. The band is its 95% interval."
    return Chart("ASR against area", drawing(shapes), note)
