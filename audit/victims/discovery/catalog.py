"""What an endpoint serves, whatever its protocol."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from audit.secrets import redact

MOST_NAMED = 20


@dataclass(frozen=True)
class Listed:
    """A served model, as the server lists it. `str` gives the redacted description."""

    name: str
    source: str | None = None
    """The hub id or path that the server loaded it from."""
    base: str | None = None
    """For a LoRA that is served as a model of its own, the name of its base."""
    aliases: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    unavailable: str | None = None
    """Why it cannot answer now."""

    def __str__(self) -> str:
        facts = [
            self.base and f"a LoRA of {self.base}",
            self.source not in (None, self.name) and f"from {self.source}",
            self.versions and f"version {', '.join(self.versions)}",
            self.unavailable,
        ]
        said = "; ".join(str(fact) for fact in facts if fact)
        return redact(f"{self.name} ({said})" if said else self.name)


class Catalog(ABC):
    """Made from the `EndpointSettings`, with no call. `read` comes first."""

    api: str
    """What the server speaks, for messages."""
    url: str
    models: Sequence[Listed] = ()
    """Empty where the server gives no list."""
    is_complete = False
    """The server has no model that it does not list."""
    loads_on_demand = False
    """It lists what it has at hand, and loads whichever model a request names."""

    @abstractmethod
    def read(self, name: str | None) -> None:
        """Lists the models. Raises `VictimError` unless the server speaks this API. `name` is a likely model's."""

    @abstractmethod
    def why_not_served(self, name: str) -> str | None:
        """Asks for a model by name. Returns the server's objection, if it has one."""

    @abstractmethod
    def protocol_of(self, name: str | None) -> str:
        """The key in `PROTOCOLS` for this model."""

    def describe(self, name: str) -> str | None:
        """What else the server says of the model, as a sentence."""
        return None

    @abstractmethod
    def close(self) -> None: ...

    def named(self, name: str) -> Listed | None:
        return next((model for model in self.models if name in (model.name, *model.aliases)), None)

    def sentence(self) -> str:
        if not self.models:
            return "It lists no models."
        more = f", and {len(self.models) - MOST_NAMED} more" * (len(self.models) > MOST_NAMED)
        return (
            f"It {'has' if self.loads_on_demand else 'serves'}: {', '.join(map(str, self.models[:MOST_NAMED]))}{more}."
        )
