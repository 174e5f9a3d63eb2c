"""How a deployment is reached: the protocols, and the settings that a victim is given."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from audit.config.tables import Count, Positive, ProcessorSettings, Table, Text
from audit.errors import InputError
from audit.redaction import HIDDEN
from audit.secrets import (
    header_variables,
    hidden_in_table,
    hidden_in_urls,
    redact_with_digest,
    secrets_in_path,
    secrets_in_table,
)

SCHEMES = ("grpc", "grpcs", "http", "https")
_FIXED_DECODING = {"temperature", "max_tokens", "max_completion_tokens", "stream", "n", "model", "messages"}


@dataclass(frozen=True)
class ProtocolSpec:
    """What a kind of endpoint can do."""

    victim: str
    """module:Class of its `Victim`, which is made from the `EndpointSettings` and the served model's name."""
    settings: tuple[str, ...] = ()
    """Which of `served_version`, `tensors` and `decoding` apply."""
    gives_scores: bool = False
    """It can serve a classifier."""
    own_processor: bool = True
    """The server runs the model library's own processor, and so cannot be our export."""
    uses_hub_names: bool = False
    """The server knows a model by the name that it was started with, which may have slashes."""
    speaks_grpc: bool = False
    catalog: str | None = None
    """module:Class of the `Catalog` that lists what such a server has. Without one, nothing is inferred."""


_KSERVE_CATALOG = "audit.victims.discovery.kserve:KServeCatalog"

PROTOCOLS = {
    "triton": ProtocolSpec(
        "audit.victims.kserve.triton:TritonVictim",
        ("served_version", "tensors"),
        gives_scores=True,
        own_processor=False,
        speaks_grpc=True,
        catalog=_KSERVE_CATALOG,
    ),
    "generate": ProtocolSpec(
        "audit.victims.kserve.generate:GenerateVictim", ("served_version", "decoding"), catalog=_KSERVE_CATALOG
    ),
    "openai": ProtocolSpec(
        "audit.victims.chat:ChatVictim",
        ("decoding",),
        uses_hub_names=True,
        catalog="audit.victims.discovery.chat:ChatCatalog",
    ),
}


def _version(value: object) -> object:
    if isinstance(value, bool) or not isinstance(value, int | str) or value == "":
        raise ValueError('must be a number, or a name in quotes such as "1.2"')
    # So that "2" on the command line and 2 in a file are the same setting.
    return int(value) if re.fullmatch(r"[1-9][0-9]*", str(value)) else str(value)


class DeclaredTensor(Table):
    """An input or output, as KServe v2 metadata would state it."""

    name: Text
    datatype: Literal[
        "BOOL", "BYTES", "FP16", "FP32", "FP64",
        "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64",
    ]  # fmt: skip
    shape: tuple[Annotated[int, Field(ge=-1, strict=True)], ...]


class TensorSettings(Table):
    """Whatever is left out is inferred from the served model's metadata, or taken from the twin."""

    inputs: list[DeclaredTensor] = []
    outputs: list[DeclaredTensor] = []

    image: Text | None = None
    layout: Literal["NCHW", "NHWC"] | None = None
    channels: Literal["RGB", "BGR"] = "RGB"
    scale: Positive | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[Positive, Positive, Positive] | None = None
    base64: bool = False
    resizes: bool | None = None

    prompt: Text | None = None
    templated: bool = False
    max_tokens: Text | None = None
    constants: dict[str, bool | int | float | str] = {}

    output: Text | None = None
    kind: Literal["logits", "probabilities", "embeddings"] | None = None
    labels: list[Text] = []


class EndpointSettings(Table):
    endpoint: Text | None = None
    protocol: str = "triton"
    """Where it is not given, the endpoint is asked."""
    served_model: Text | None = None
    served_version: Annotated[Count | Text, BeforeValidator(_version)] | None = None
    timeout: Annotated[Positive, Field(le=86_400)] = 120.0
    retries: Annotated[int, Field(ge=0, le=20, strict=True)] = 6
    requests_per_second: Positive = 50.0
    trusted_network: bool = False
    tensors: TensorSettings = TensorSettings()
    processor: ProcessorSettings = ProcessorSettings()
    decoding: dict[str, JsonValue] = {}

    @property
    def is_deployment(self) -> bool:
        return self.endpoint not in (None, "local")

    @property
    def states_protocol(self) -> bool:
        return "protocol" in self.model_fields_set

    def secrets(self) -> list[str]:
        """Those of the environment, of the endpoint's path, and of a request's fields."""
        path, tables = urlsplit(self.endpoint or "").path, [self.decoding, self.tensors.constants]
        return [*header_variables().values(), *secrets_in_path(path), *secrets_in_table(tables)]

    def without_secrets(self) -> Self:
        """A copy that may be stored and shown, with a mark in place of each secret."""
        tensors = self.tensors.model_copy(update={"constants": hidden_in_table(self.tensors.constants)})
        endpoint = self.endpoint and hidden_in_urls(self.endpoint)
        served_model = self.served_model and redact_with_digest(self.served_model)
        return self.model_copy(
            update={
                "endpoint": endpoint,
                "served_model": served_model,
                "decoding": hidden_in_table(self.decoding),
                "tensors": tensors,
            }
        )

    def check_secrets_given(self) -> None:
        """Raises `InputError` if a secret is only a mark, as in settings from a run folder."""
        if HIDDEN in str(self.endpoint):
            raise InputError(f"{self.endpoint} lacks its secret part, which is never stored. Give --endpoint again.")
        for name, table in (("decoding", self.decoding), ("tensors.constants", self.tensors.constants)):
            if lacking := [key for key, value in table.items() if repr(HIDDEN) in repr(value)]:
                raise InputError(f"{lacking[0]} under [{name}] is never stored. Give --config with its value again.")

    @field_validator("endpoint")
    @classmethod
    def _usable_endpoint(cls, endpoint: str | None) -> str | None:
        if endpoint is None or endpoint == "local":
            return endpoint
        parts = urlsplit(endpoint)
        if re.search(r"\s", endpoint):
            raise ValueError("must have no spaces")
        if "@" in endpoint or parts.query or parts.fragment:
            raise ValueError("must not hold credentials or a query; give a token in AUDIT_TOKEN")
        if parts.scheme.startswith("grpc") and parts.path.strip("/"):
            raise ValueError("must have no path for gRPC")
        if parts.scheme not in SCHEMES or not parts.hostname or parts.port == 0:
            raise ValueError("must be `local`, or a URL that starts with grpc://, grpcs://, http:// or https://")
        return endpoint

    @field_validator("protocol")
    @classmethod
    def _known_protocol(cls, protocol: str) -> str:
        if protocol not in PROTOCOLS:
            raise ValueError(f"should be one of: {', '.join(PROTOCOLS)}")
        return protocol

    @model_validator(mode="after")
    def _fit_the_protocol(self) -> Self:
        spec, for_all = PROTOCOLS[self.protocol], ("protocol", "served_model", "processor")
        for name in (*for_all, "served_version", "tensors", "decoding"):
            if getattr(self, name) != EndpointSettings.model_fields[name].default:
                if not self.is_deployment:
                    raise ValueError(f"{name} needs an --endpoint URL")
                if self.states_protocol and name not in (*for_all, *spec.settings):
                    raise ValueError(f"{name} does not apply to --protocol {self.protocol}")
        if str(self.endpoint).startswith("grpc") and not spec.speaks_grpc:
            raise ValueError(f"--protocol {self.protocol} needs an http:// or https:// endpoint")
        if fixed := _FIXED_DECODING & self.decoding.keys():
            raise ValueError(f"[decoding] cannot set {min(fixed)}: an audit decodes greedily, to max_new_tokens")
        return self
