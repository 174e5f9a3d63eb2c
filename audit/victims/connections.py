"""From an endpoint's settings to its victim."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name

from audit.config.endpoint import PROTOCOLS, EndpointSettings
from audit.errors import InputError, VictimError
from audit.victims.base import Victim
from audit.victims.discovery.catalog import Listed
from audit.victims.discovery.choice import adapter_notes, choose, repository_names, undecided, wanted_of
from audit.victims.discovery.recognition import open_catalog


@dataclass(frozen=True)
class Served:
    """What an endpoint serves, and which of it is meant."""

    protocol: str
    models: Sequence[Listed] = ()
    chosen: Listed | None = None
    undecided: str | None = None
    """Why none was chosen."""
    description: str | None = None
    notes: Sequence[str] = ()
    """What the user should know of the choice."""

    def settings(self) -> dict[str, str]:
        """Raises `InputError` if the user has to choose."""
        if self.undecided:
            raise InputError(self.undecided)
        return {"protocol": self.protocol} | ({"served_model": self.chosen.name} if self.chosen else {})


def discover(endpoint: EndpointSettings, names: Sequence[str], adapter: Path | None = None) -> Served:
    """Asks the endpoint. `names` are what it may call the model, where `served_model` does not say.

    Raises `InputError` for a wrong port, protocol, key or name.
    """
    if not PROTOCOLS[endpoint.protocol].catalog:
        return Served(endpoint.protocol, chosen=Listed(endpoint.served_model) if endpoint.served_model else None)
    with closing(open_catalog(endpoint, endpoint.served_model or next(iter(repository_names(names)), None))) as catalog:
        try:
            name = choose(catalog, wanted := wanted_of(catalog, endpoint, names, adapter))
            protocol = endpoint.protocol if endpoint.states_protocol else catalog.protocol_of(name)
        except VictimError as error:
            raise InputError(f"Cannot reach the model at {error}") from error
        if not name:
            return Served(protocol, catalog.models, undecided=undecided(catalog, wanted))
        chosen = replace(catalog.named(name) or Listed(name), name=name)
        return Served(
            protocol, catalog.models, chosen, None, catalog.describe(name), adapter_notes(catalog, chosen, wanted)
        )


def connect(endpoint: EndpointSettings, default_name: str) -> Victim:
    """Raises `InputError` if the endpoint does not answer, or lacks the model."""
    return resolve_name(PROTOCOLS[endpoint.protocol].victim)(endpoint, endpoint.served_model or default_name)


class Connections:
    """The deployments that an operation has reached. Each is connected once, and stays open until `close`."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, str], Victim] = {}

    def to(self, endpoint: EndpointSettings, default_name: str) -> Victim:
        reached_by = endpoint.model_dump_json(include=EndpointSettings.model_fields.keys() - {"served_model"})
        if (key := (reached_by, endpoint.served_model or default_name)) not in self._open:
            self._open[key] = connect(endpoint, default_name)
        return self._open[key]

    def assumptions(self) -> list[str]:
        """What the victims had to find by trial, because their servers do not state it."""
        return [said for victim in self._open.values() if (said := getattr(victim, "assumed", None))]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
