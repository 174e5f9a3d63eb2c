"""Starting or joining a Ray cluster, and what each worker asks of it."""

import ipaddress
import logging
import math
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import ray

from audit.errors import InputError, one_line
from audit.pipeline.workers import LOOPBACK_SWITCH, environment
from audit.victims.local_triton.process import HOST

_QUIET = {"log_to_driver": False, "logging_level": logging.CRITICAL}
CONNECT_SECONDS = 10


@contextmanager
def confined() -> Iterator[dict[str, Any]]:
    """Gives the options for a Ray that starts in this block to listen on loopback alone, and to call nobody.

    Even with its dashboard and statistics off, Ray starts a dashboard process that calls cloud metadata addresses. It
    does without that process if its port is taken, so the port is held meanwhile.
    """
    # Ray's workers would otherwise yield to every other process on the machine.
    with environment(**{LOOPBACK_SWITCH: "0"}, RAY_worker_niceness="0"), socket.create_server((HOST, 0)) as held:
        if not ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
            raise InputError(
                "This program imported Ray before the audit did, so it would listen on the network. Set"
                f" {LOOPBACK_SWITCH}=0 in the environment, or call ray.init() yourself first."
            )
        yield {"include_dashboard": False, "dashboard_host": HOST, "dashboard_port": held.getsockname()[1]}


@contextmanager
def connected(address: str | None, workers: int) -> Iterator[None]:
    """Starts or joins Ray for the length of the block. A connection of the caller's own is used, and left open."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            on_stop = signal.getsignal(signal.SIGTERM)
            try:
                _join(address) if address else _start(workers)
            except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                action = f"join Ray at {address}" if address else "start Ray"
                raise InputError(f"Cannot {action}: {one_line(error)}") from error
            # Ray puts in a handler of its own, which prints a crash report. Only the main thread has any.
            with suppress(ValueError):
                signal.signal(signal.SIGTERM, on_stop)
        yield


def _start(workers: int) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with confined() as options:
        ray.init("local", num_cpus=max(cores, workers), **options, **_QUIET)


def _join(address: str) -> None:
    if address != "auto":
        # Ray would try for many minutes.
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 0), CONNECT_SECONDS).close()
    ray.init(address, **_QUIET)


def worker_resources(workers: int, device: str, is_local: bool) -> dict[str, Any]:
    """A GPU each where the cluster has any, and an even share of a machine's cores."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    gpus = 0 if device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    if (gpus or device == "cuda") and workers > gpus and is_local:
        raise InputError(f"--workers {workers} needs a GPU each, and there are {gpus}. Lower it, or use --device cpu.")
    on_gpu = bool(gpus) or device == "cuda"
    hosts = [node["CPU"] for node in nodes if node.get("GPU") or not gpus] or [1]
    return {"num_cpus": max(int(min(hosts) // math.ceil(workers / len(hosts))), 1), "num_gpus": int(on_gpu)}
