"""A study's matrices as a list of runs. Listing them needs neither images nor weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from audit.attacks.registry import attack_for, attack_named
from audit.config.files import validated
from audit.config.settings import Settings
from audit.config.study import Matrix, Study
from audit.errors import InputError
from audit.files import json_digest, readable_name
from audit.results.study import CellRecord
from audit.twins.loading.checkpoint import family_of
from audit.twins.registry import Family

MOST_CELLS = 10_000


@dataclass(frozen=True)
class Cell:
    record: CellRecord
    settings: Settings


def cells_of(study: Study) -> list[Cell]:
    """Each cell once, in the file's order, without those that mean nothing, such as a classifier's captions."""
    families = {name: family_of(settings.model) for name, settings in study.models.items()}
    cells: dict[str, Cell] = {}
    for number, matrix in enumerate(study.matrices, 1):
        found = 0
        for name in matrix.models or study.models:
            for cell in _combinations(name, study.models[name], families[name], matrix):
                cells.setdefault(cell.record.name, cell)
                if (found := found + 1) > MOST_CELLS or len(cells) > MOST_CELLS:
                    raise InputError(f"The study has over {MOST_CELLS:,} cells, which is the limit.")
        if not found:
            raise InputError(
                f"Matrix {number} has no cell: its tasks or loss weights fit none of its models and attacks."
            )
    return list(cells.values())


def _combinations(name: str, base: Settings, family: Family, matrix: Matrix) -> Iterator[Cell]:
    axes: dict[str, Sequence[Any]] = {
        "task": matrix.tasks or [base.task_or(family.default_task)],
        "target": matrix.targets or base.targets,
        "attack": matrix.attacks or [base.attack],
        "area": matrix.areas or [base.area],
        "loss": matrix.losses or [base.loss],
        "seed": matrix.seeds or [base.seed],
    }
    # Every seed attacks the same images.
    shared = base.model_dump(exclude={"other_targets"}) | {
        "data_seed": base.seed if base.data_seed is None else base.data_seed
    }
    for values in product(*axes.values()):
        settings = validated(Settings, shared | dict(zip(axes, values, strict=True)))
        is_weighted, loss = attack_named(settings.attack).uses_loss_weights, settings.loss
        if settings.task in family.tasks and not loss.unused_in(settings.task) and (is_weighted or not loss.changed):
            attack_for(settings)
            fields = settings.model_dump(include=set(axes)) | {"model": name, "loss": loss.changed}
            yield Cell(CellRecord.model_validate(fields | {"name": _folder_name(fields)}), settings)


def _folder_name(fields: dict[str, Any]) -> str:
    words = [
        fields["model"],
        fields["task"],
        fields["target"],
        fields["attack"],
        f"{fields['area']:g}",
        *fields["loss"],
    ]
    readable = "-".join(map(readable_name, words))
    return f"{readable}-seed{fields['seed']}-{json_digest(fields)[:8]}"
