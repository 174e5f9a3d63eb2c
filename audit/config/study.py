"""A study's file: its models, and the matrices of audits to run on them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from audit.config.files import given, read_settings_file, relative_to, validated
from audit.config.settings import Settings
from audit.config.tables import Area, LossWeights, Seed, Table, Text
from audit.errors import InputError
from audit.tasks.base import TaskName

_GATES = ("max_asr", "baseline", "max_rise")
_FOR_THE_WHOLE_STUDY = ("out", "workers", "ray_address")


class Matrix(Table):
    """Every combination is a cell. A list that is left out has the one value of the model's settings."""

    models: list[Text] = []
    tasks: list[TaskName] = []
    targets: list[Text] = []
    attacks: list[Text] = []
    areas: list[Area] = []
    losses: list[LossWeights] = []
    seeds: list[Seed] = []


class _File(Table):
    models: Annotated[dict[Text, dict[str, Any]], Field(min_length=1)]
    matrix: Annotated[list[Matrix], Field(min_length=1)]


@dataclass(frozen=True)
class Study:
    models: dict[str, Settings]
    """By the name that the report gives each."""
    matrices: list[Matrix]

    @classmethod
    def load(cls, path: Path | str, **options: Any) -> Self:
        """A model's own settings override the file's top level, and `options` override both."""
        path = Path(path)
        shared = read_settings_file(path, [*Settings.model_fields, *_File.model_fields])
        if missing := [name for name in _File.model_fields if name not in shared]:
            table = {"models": "[models.NAME]", "matrix": "[[matrix]]"}[missing[0]]
            raise InputError(f"{path} is not a study: it has no {table} table.")
        file = validated(_File, {name: shared.pop(name) for name in _File.model_fields})
        models = {}
        for name, own in file.models.items():
            values = shared | relative_to(path.parent, own) | given(options)
            if gate := next(filter(values.__contains__, _GATES), None):
                raise InputError(f"A study only measures, so it takes no {gate}. Gate one setting with `audit run`.")
            if misplaced := next(filter(own.__contains__, _FOR_THE_WHOLE_STUDY), None):
                raise InputError(f"{misplaced} holds for the whole study. Move it to the top of {path}.")
            try:
                models[name] = Settings.load(**{"model": name} | values)
            except InputError as error:
                raise InputError(f"Under [models.{name}]: {error}") from None
        if unknown := {name for matrix in file.matrix for name in matrix.models} - models.keys():
            raise InputError(f"A matrix names the model {min(unknown)!r}, and {path} has no table for it.")
        return cls(models, file.matrix)

    @property
    def shared(self) -> Settings:
        """Any model's settings, to read those that hold for the whole study."""
        return next(iter(self.models.values()))
