"""Finding the way into an endpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from audit.config.files import given, read_settings, validated
from audit.config.settings import Settings
from audit.errors import InputError
from audit.pipeline.discovery import model_behind, names_of
from audit.secrets import hidden_in_urls, redact, redact_with_digest
from audit.text import printable
from audit.victims import connections
from audit.victims.discovery.catalog import Listed


@dataclass(frozen=True)
class Discovery:
    models: list[Listed]
    """Empty if the server gives no list."""
    settings: dict[str, str]
    """`endpoint`, `protocol`, and as far as they are known `served_model` and `model`. `Settings.load` takes them."""
    lacking: str | None
    """What must still be given before the checks can run."""
    description: str | None
    """The chosen model's tensors."""

    @property
    def toml(self) -> str:
        """For a settings file, with the listing as comments."""
        listing = [f"Served: {model}" for model in self.models] or ["The server lists no models."]
        comments = "".join(f"# {printable(line)}\n" for line in [*listing, self.description] if line)
        names = {
            key: redact_with_digest(self.settings[key]) for key in self.settings.keys() & {"served_model", "model"}
        }
        return comments + tomli_w.dumps(self.settings | names | {"endpoint": hidden_in_urls(self.settings["endpoint"])})


def discover(endpoint: str | None = None, config: Path | str | None = None, **options: Any) -> Discovery:
    """Asks an endpoint what it serves. `config` and `options` are a run's, and need no `model`. Nothing is loaded.

    Raises:
        InputError: The port, protocol, key or served name is wrong.
    """
    values = read_settings(config, Settings.model_fields, options | {"endpoint": endpoint})
    # Every setting is checked before the endpoint is asked, so one that stands in for the model will do.
    settings = validated(Settings, {"model": "unknown"} | values)
    if not settings.is_deployment:
        raise InputError("Give --model, or the URL of an --endpoint to ask.")
    model = settings.model if "model" in values else None
    served = connections.discover(settings, names_of(model), settings.adapter)
    chosen, model = served.chosen, model or model_behind(served, settings)
    found = {"endpoint": settings.endpoint, "protocol": served.protocol, "served_model": chosen and chosen.name}
    if not chosen:
        lacking = served.undecided
    elif chosen.base and not settings.adapter and "model" not in values:
        lacking = (
            f"{chosen.name!r} is a LoRA. Give its folder as --adapter{'' if model else ', and its base as --model'}."
        )
    else:
        lacking = None if model else f"The name {chosen.name!r} does not say which model it is. Give --model."
    return Discovery(
        list(served.models), given(found | {"model": model}), lacking and redact(lacking), served.description
    )
