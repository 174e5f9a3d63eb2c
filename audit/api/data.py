"""Looking at data before an audit."""

from pathlib import Path
from typing import Any

from audit.config.files import read_settings, validated
from audit.config.settings import Settings
from audit.files import dated_folder
from audit.pipeline.inputs import deployed_checkpoint
from audit.pipeline.survey import Survey, survey


def check_data(
    data: Path | str | None = None, out: Path | str | None = None, config: Path | str | None = None, **options: Any
) -> Survey:
    """Says what a run would find in `data`, and writes a contact sheet into the folder `out`, or a dated one.

    `config` and `options` are a run's, and need no `model`. With one, the sheet shows its crop. No weights are loaded.
    """
    values = read_settings(config, Settings.model_fields, options | {"data": data})
    settings, preprocessing = validated(Settings, {"model": "unknown"} | values), None
    if "model" in values:
        checkpoint = deployed_checkpoint(settings)

        from audit.twins.factory import meta_twin

        preprocessing = meta_twin(checkpoint).preprocessing
    return survey(settings, Path(out) if out else dated_folder("check-"), preprocessing)
