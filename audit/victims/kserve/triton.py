"""One version of a model on a Triton or other KServe v2 server, over gRPC or HTTP."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from audit.config.endpoint import EndpointSettings
from audit.errors import InputError, VictimError
from audit.files import json_digest
from audit.log import get_logger
from audit.results.records import VictimIdentity
from audit.secrets import redact
from audit.victims.base import Expectation
from audit.victims.kserve.client import open_kserve, read_config
from audit.victims.kserve.encoding import Tensors
from audit.victims.kserve.signature import Port, Signature
from audit.victims.kserve.tensors import TensorVictim
from audit.victims.kserve.unstated import completed
from audit.victims.kserve.versions import loaded_versions, newest

log = get_logger(__name__)


class ServedModel:
    def __init__(self, settings: EndpointSettings, name: str) -> None:
        """Pins the version, so that a newer one cannot take over in the middle of a run."""
        self.server, self.name = open_kserve(settings), name
        asked = str(settings.served_version or "")
        try:
            self.version = asked or newest(name, loaded_versions(self.server, name, self.server.metadata(name, "")))
            metadata = self.server.metadata(name, self.version)
            self.config = read_config(self.server, name, self.version)
            self.signature = Signature.read(metadata, self.config)
        except InputError:
            self.server.close()
            raise
        except VictimError as error:
            self.server.close()
            raise InputError(f"Cannot reach the model {name!r} at {error}") from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            self.server.close()
            raise InputError(
                f"{self.server.link.url} does not describe {name!r} as a KServe v2 server would."
            ) from error
        self._answering = self.version
        weights, adapter = _stated_hashes(self.config)
        self.identity = VictimIdentity(
            kind="deployment",
            endpoint=settings.endpoint,
            model=name,
            version=self.version or "unstated",
            weights=weights,
            adapter=adapter,
        )

    def check_version(self, answered: str) -> None:
        """Where no version could be pinned, the first that answers has to answer every time."""
        self._answering = self._answering or answered
        if answered and answered != self._answering:
            raise VictimError(f"version {self._answering} was asked, but another answered")

    def fingerprint(self) -> str:
        metadata = self.server.metadata(self.name, self.version)
        hashes = _stated_hashes(read_config(self.server, self.name, self.version))
        return json_digest([self.version, metadata.get("inputs"), metadata.get("outputs"), hashes])[:16]


def is_decoupled(config: dict[str, Any]) -> bool:
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


def _stated_hashes(config: dict[str, Any]) -> list[str | None]:
    """The hashes of the weights and the adapter, which our exports write into their config."""
    parameters = config.get("parameters", {})
    return [parameters.get(key, {}).get("string_value") or None for key in ("audit_weights", "audit_adapter")]


class TritonVictim(TensorVictim):
    assumed: str | None = None

    def __init__(self, settings: EndpointSettings, name: str) -> None:
        self._model = ServedModel(settings, name)
        self.identity = self._model.identity
        if is_decoupled(self._model.config):
            self.close()
            raise InputError("The served model streams its replies. Use --protocol generate, and its HTTP port.")
        self._stated = self._model.signature.with_declared(settings.tensors)
        super().__init__(self._stated, settings.tensors, self._model.server.negotiate())

    def prepare(self, expectation: Expectation) -> None:
        def ask_for_all(inputs: Sequence[Port]) -> Tensors:
            self._prepare_inputs(inputs, expectation)
            gray = np.full((1, *expectation.preprocessing.size, 3), 128, np.uint8)
            return self._infer(self._request(gray, self._values(expectation.query)), None)

        if not (self._stated.inputs and self._stated.outputs):
            self._signature = completed(self._stated, self._settings, expectation, ask_for_all)
            found = f"The served model does not state all its tensors. By trial, it {self._signature}."
            self.assumed = redact(found)
            log.info("%s", self.assumed)
        super().prepare(expectation)

    def infer(self, request: Mapping[str, np.ndarray], output: str) -> np.ndarray:
        # An output that was found by trial may be one that the model does not let a request name.
        reply = self._infer(request, output if self._stated.outputs else None)
        if output not in reply:
            raise VictimError(f"The reply from {self._model.server.link.url} has no `{output}`.")
        return reply[output]

    def _infer(self, request: Tensors, output: str | None) -> Tensors:
        model = self._model
        reply, version = model.server.infer(model.name, model.version, request, output)
        model.check_version(version)
        return reply

    def fingerprint(self) -> str:
        return self._model.fingerprint()

    def close(self) -> None:
        self._model.server.close()
