"""The KServe v2 calls that an audit makes, over HTTP or gRPC."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol
from urllib.parse import quote, urlsplit

import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from audit.config.endpoint import EndpointSettings
from audit.errors import VictimDown, VictimError
from audit.victims.kserve import encoding
from audit.victims.kserve.encoding import Tensors
from audit.victims.transport.http import LONGEST_REPLY, HttpLink
from audit.victims.transport.link import Link, NotOffered, Refused, TimedOut, TooLarge, Transient, Unauthenticated


class KServe(Protocol):
    """A KServe v2 server. A version of "" is the one that the server chooses."""

    link: Link

    def server_metadata(self) -> dict[str, Any]: ...

    def index(self) -> list[dict[str, Any]]:
        """The model repository: a `name`, and perhaps a `version`, `state` and `reason`, for each version."""

    def negotiate(self) -> int:
        """Settles how tensors are sent. Returns the most by which that makes them larger."""

    def metadata(self, model: str, version: str) -> dict[str, Any]: ...

    def config(self, model: str, version: str) -> dict[str, Any]: ...

    def infer(self, model: str, version: str, request: Tensors, output: str | None) -> tuple[Tensors, str]:
        """The reply's tensors, and the version that answered if it says. An `output` of None asks for all."""

    def close(self) -> None: ...


def open_kserve(settings: EndpointSettings) -> KServe:
    return GrpcKServe(settings) if str(settings.endpoint).startswith("grpc") else HttpKServe(settings)


def read_config(server: KServe, model: str, version: str) -> dict[str, Any]:
    """Triton's configuration of the model. It is empty on other servers, and where the call is restricted."""
    try:
        return server.config(model, version)
    except VictimDown:
        raise
    except VictimError:
        return {}


def read_index(server: KServe) -> list[dict[str, str]] | None:
    """The index with all four keys in each entry. None where the server has none, or restricts the call."""
    keys = ("name", "version", "state", "reason")
    with suppress(VictimError, AttributeError, LookupError, TypeError):
        return [{key: str(entry.get(key) or "") for key in keys} for entry in server.index()]
    return None


def model_path(model: str, version: str) -> str:
    return f"/v2/models/{quote(model, safe='')}" + (f"/versions/{quote(version, safe='')}" if version else "")


class HttpKServe:
    """Over our own link: tritonclient's HTTP transport hangs when threads share it, and hides Retry-After."""

    def __init__(self, settings: EndpointSettings) -> None:
        self.link: Any = HttpLink(settings)
        self._binary: bool | None = None
        """Whether the server takes binary tensors. Where its metadata is out of reach, the first request finds out."""

    def server_metadata(self) -> dict[str, Any]:
        return self.link.json("/v2")

    def index(self) -> list[dict[str, Any]]:
        try:
            return self.link.json("/v2/repository/index", {}, brief=True)
        except NotOffered:
            # The kserve package has no index, but lists the names.
            return [{"name": name, "state": "READY"} for name in self.link.json("/v2/models")["models"]]

    def negotiate(self) -> int:
        with suppress(VictimError, LookupError, TypeError):
            self._binary = "binary_tensor_data" in self.server_metadata()["extensions"]
        return 1 if self._binary else encoding.JSON_GROWTH

    def metadata(self, model: str, version: str) -> dict[str, Any]:
        return self.link.json(model_path(model, version))

    def config(self, model: str, version: str) -> dict[str, Any]:
        return self.link.json(f"{model_path(model, version)}/config")

    def infer(self, model: str, version: str, request: Tensors, output: str | None) -> tuple[Tensors, str]:
        path = f"{model_path(model, version)}/infer"
        if self._binary is not None:
            return self._exchange(path, request, output, self._binary)
        try:
            reply, self._binary = self._exchange(path, request, output, binary=True), True
        except VictimDown, Refused, TooLarge:
            raise
        except VictimError:
            reply, self._binary = self._exchange(path, request, output, binary=False), False
        return reply

    def _exchange(self, path: str, request: Tensors, output: str | None, binary: bool) -> tuple[Tensors, str]:
        body, headers = self.link.send(path, *(encoding.binary_body if binary else encoding.json_body)(request, output))
        try:
            return encoding.read_http_reply(body, headers, output)
        except Exception:  # The parser lets through whatever a malformed reply raises.
            raise VictimError(f"{self.link.url} sent a reply that is not KServe v2.") from None

    def close(self) -> None:
        self.link.close()


class GrpcKServe:
    def __init__(self, settings: EndpointSettings) -> None:
        self.link = Link(settings)
        parts, credentials = urlsplit(self.link.url), self.link.credentials
        # gRPC would report a damaged certificate as a server that is down.
        credentials.tls_context()
        self._client = tritonclient.grpc.InferenceServerClient(
            parts.netloc,
            ssl=parts.scheme == "grpcs",
            root_certificates=credentials.authority,
            private_key=credentials.key or credentials.certificate,
            certificate_chain=credentials.certificate,
            channel_args=[
                ("grpc.max_send_message_length", -1),
                ("grpc.max_receive_message_length", LONGEST_REPLY),
                ("grpc.enable_http_proxy", 0),
                ("grpc.max_reconnect_backoff_ms", 1000),
                ("grpc.use_local_subchannel_pool", 1),
            ],
        )

    def server_metadata(self) -> dict[str, Any]:
        return self._call(self._client.get_server_metadata, brief=True, as_json=True)

    def index(self) -> list[dict[str, Any]]:
        return self._call(self._client.get_model_repository_index, brief=True, as_json=True).get("models", [])

    def negotiate(self) -> int:
        return 1

    def metadata(self, model: str, version: str) -> dict[str, Any]:
        return self._call(self._client.get_model_metadata, model, version, brief=True, as_json=True)

    def config(self, model: str, version: str) -> dict[str, Any]:
        return self._call(self._client.get_model_config, model, version, brief=True, as_json=True).get("config", {})

    def infer(self, model: str, version: str, request: Tensors, output: str | None) -> tuple[Tensors, str]:
        inputs, outputs = encoding.library_tensors(tritonclient.grpc, request, output)
        return encoding.read_grpc_reply(
            self._call(self._client.infer, model, inputs, version, outputs, brief=False), output
        )

    def close(self) -> None:
        self._client.close()

    def _call(self, method: Callable[..., Any], *arguments: object, brief: bool, **options: object) -> Any:
        def exchange(deadline: float) -> Any:
            try:
                return method(*arguments, headers=self.link.credentials.headers, client_timeout=deadline, **options)
            except InferenceServerException as error:
                raise _fault(str(error.status()).removeprefix("StatusCode."), error.message(), deadline) from None

        return self.link.call(exchange, brief)


def _fault(status: str, message: str, deadline: float) -> VictimError:
    if status == "DEADLINE_EXCEEDED":
        return TimedOut(f"no reply within {deadline:g} s")
    if status == "RESOURCE_EXHAUSTED" and "larger than" in message:
        return TooLarge(message)
    # gRPC reports a missing header and a refused certificate as UNAVAILABLE too.
    if status in ("UNAUTHENTICATED", "PERMISSION_DENIED") or "is restricted" in message:
        return (Unauthenticated if status == "UNAUTHENTICATED" else Refused)(f"{status} {message}")
    passing = status in ("UNAVAILABLE", "RESOURCE_EXHAUSTED", "ABORTED", "CANCELLED") and "CERTIFICATE" not in message
    return (Transient if passing else VictimError)(f"{status} {message}")
