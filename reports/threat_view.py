"""What a run measured beside its rate: the control for hiding, the smallest patches, and the size of the objects."""

from collections.abc import Sequence

from audit.data.boxes import SIZE_CLASSES, size_class
from audit.results.areas import areas_of, rate_at
from audit.results.reading import scenes_of
from audit.results.records import Sample
from audit.results.statistics import Scenes
from audit.results.store import FinishedRun
from reports.charts import area_curve
from reports.document import Section
from reports.rates import share_row, share_table

MOST_STEPS = 60
"""Canvases of many sizes give many areas. The curve is drawn through so many."""


def threat_sections(run: FinishedRun) -> list[Section]:
    valid, scenes, settings = [sample for sample in run.samples if sample.is_valid], scenes_of(run), run.info.settings
    if not valid:
        return []
    return [
        *([_hiding(valid, scenes)] if settings.threat.hides else []),
        *([_smallest(valid, scenes, run.summary.median_area)] if settings.shrink and areas_of(valid) else []),
    ]


def by_object_size(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """The images that have boxes of the target, by the size of the largest."""
    largest = {
        s.source: size_class(max(s.target_boxes, key=lambda b: b.width * b.height)) for s in samples if s.target_boxes
    }
    sizes = {name: [sample for sample in samples if largest.get(sample.source) == name] for name in SIZE_CLASSES}
    return {name: group for name, group in sizes.items() if group}


def _hiding(valid: Sequence[Sample], scenes: Scenes) -> Section:
    rows = []
    for name, group in {"": valid, **{f", {size} targets": g for size, g in by_object_size(valid).items()}}.items():
        rows += [
            share_row(f"The patch{name}", {s.source: s.status == "success" for s in group}, scenes),
            share_row(f"Plain gray in its place{name}", {s.source: bool(s.control_fooled) for s in group}, scenes),
        ]
    unboxed = sum(not sample.target_boxes for sample in valid)
    where = (
        f"{unboxed:,} of the {len(valid):,} images have no box for the target, so their patches may cover it."
        if unboxed
        else "Every patch lies off the target's boxes."
    )
    note = f"To cover an object is no attack: where plain gray does as well, the patch's pattern added nothing. {where}"
    return Section("Hiding against covering", note, share_table("Hidden by", rows))


def _smallest(valid: Sequence[Sample], scenes: Scenes, median: float | None) -> Section:
    areas = areas_of(valid)
    shown = sorted({*areas[:: len(areas) // MOST_STEPS + 1], areas[-1], max(sample.area or 0 for sample in valid)})
    middle = f"The median is {median * 100:.3g}% of the image." if median else "Over half of the images resisted."
    note = f"Each patch that worked was made smaller, step by step, until it failed. {middle}"
    return Section(
        "Smallest patches", note, charts=[area_curve({area: rate_at(area, valid, scenes) for area in shown})]
    )
