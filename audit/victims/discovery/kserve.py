"""The models of a KServe v2 server."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from audit.config.endpoint import EndpointSettings
from audit.errors import VictimDown, VictimError
from audit.secrets import redact
from audit.victims.discovery.catalog import Catalog, Listed
from audit.victims.kserve.client import open_kserve, read_config, read_index
from audit.victims.kserve.generate import VLLM_INPUTS
from audit.victims.kserve.signature import Signature
from audit.victims.kserve.triton import is_decoupled
from audit.victims.transport.link import Refused


class KServeCatalog(Catalog):
    api = "KServe v2"

    def __init__(self, settings: EndpointSettings) -> None:
        self._server, self._is_grpc = open_kserve(settings), str(settings.endpoint).startswith("grpc")
        self.url = self._server.link.url

    def read(self, name: str | None) -> None:
        self._recognise(name)
        versions: dict[str, list[dict[str, str]]] = {}
        for entry in read_index(self._server) or ():
            versions.setdefault(entry["name"], []).append(entry)
        self.models = [_listed(name, entries) for name, entries in sorted(versions.items())]

    def why_not_served(self, name: str) -> str | None:
        try:
            self._server.metadata(name, "")
        except VictimDown, Refused:
            raise
        except VictimError as error:
            return str(error).removeprefix(f"{self.url}: ")
        return None

    def protocol_of(self, name: str | None) -> str:
        is_vllm = name and not self._is_grpc and {port.name for port in self._signature(name).inputs} >= VLLM_INPUTS
        return "generate" if is_vllm and is_decoupled(read_config(self._server, str(name), "")) else "triton"

    def describe(self, name: str) -> str:
        return redact(f"{name} {self._signature(name)}.")

    def close(self) -> None:
        self._server.close()

    def _signature(self, name: str) -> Signature:
        # The victim says what is wrong with a model's metadata.
        with suppress(VictimError, AttributeError, LookupError, TypeError, ValueError):
            return Signature.read(self._server.metadata(name, ""), {})
        return Signature((), ())

    def _recognise(self, name: str | None) -> None:
        """Either metadata will do: a gateway may pass on a model's own routes alone."""
        faults = []
        of_model: list[Callable[[], Any]] = [partial(self._server.metadata, name, "")] if name else []
        for ask in [*of_model, self._server.server_metadata]:
            try:
                if isinstance(reply := ask(), dict) and "name" in reply:
                    return
                faults.append(VictimError(f"{self.url} does not describe itself as a KServe v2 server would."))
            except VictimDown:
                raise
            except VictimError as error:
                faults.append(error)
        raise next((fault for fault in faults if isinstance(fault, Refused)), faults[0])


def _listed(name: str, entries: list[dict[str, str]]) -> Listed:
    ready = [entry for entry in entries if entry["state"].endswith("READY")]
    why = (
        None
        if ready
        else ": ".join(filter(None, ["not loaded", redact(entries[0]["reason"]).partition("\n")[0][:200]]))
    )
    return Listed(name, versions=tuple(sorted(filter(None, (entry["version"] for entry in ready)))), unavailable=why)
