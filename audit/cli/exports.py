"""The commands that list, export and serve models."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from audit.cli import options
from audit.cli.heartbeat import heartbeat


def models() -> None:
    """List the named models, with their tasks and memory needs."""
    from rich.console import Console
    from rich.table import Column, Table

    from audit import api

    sizes = (Column(title, justify="right") for title in ("Parameters", "Local", "Remote"))
    table = Table(Column("Name", no_wrap=True), Column("Tasks", no_wrap=True), *sizes, box=None, pad_edge=False)
    for model in api.models():
        memory = (f"{gigabytes:.0f} GB" for gigabytes in (model.local_gb, model.remote_gb))
        table.add_row(model.name, ", ".join(model.tasks), f"{model.parameters / 1e9:.2f} B", *memory)
    console = Console(highlight=False)
    console.print(table)
    console.print(
        "\nLocal: memory for the twin and a local victim in fp32.\nRemote: for the twin alone in half precision,"
        " against an --endpoint URL.\n--model also takes the hub id or folder of a model of these families."
    )


def export(
    model: options.Model = None,
    adapter: options.Adapter = None,
    consistency: options.Consistency = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="Default: leave it in the cache.")] = None,
    backend: Annotated[
        str,
        Option(
            metavar="NAME",
            help="Triton's python, its onnxruntime (for fixed-label classifiers), or transformers for a checkpoint"
            " with the adapter merged, which vLLM loads too.",
        ),
    ] = "python",
    config: options.Config = None,
    device: options.Device = None,
    precision: options.ExportPrecision = None,
) -> None:
    """Write a Triton model repository of ONNX graphs, or a merged checkpoint, checked against PyTorch."""
    from audit import api
    from audit.cli.terminal import Terminal, show

    settings = api.ModelSettings.load(
        config, model=model, adapter=adapter, consistency=consistency, device=device, precision=precision
    )
    exported = api.export(settings, out, Terminal(), backend)
    if backend == "transformers":
        show("Loaded again, it has the adapted model's weights and gives its reply.")
        show(f"Merged checkpoint: {exported.root}")
        return
    show(f"{exported.receipt.name} matches PyTorch to {exported.receipt.parity_error:.1e} of the logits' range.")
    show(f"Model repository: {exported.root}")


def serve(
    context: typer.Context,
    repository: Annotated[Path | None, Argument(help="A folder from `audit export`, in place of --model.")] = None,
    model: options.Model = None,
    adapter: options.Adapter = None,
    consistency: options.Consistency = None,
    http_port: Annotated[int, Option(metavar="PORT", help="0 picks a free one.")] = 8000,
    grpc_port: Annotated[int, Option(metavar="PORT", help="0 picks a free one.")] = 8001,
    config: options.Config = None,
    device: options.Device = None,
    precision: options.ExportPrecision = None,
) -> None:
    """Serve a model with NVIDIA's Triton on loopback, until Ctrl-C."""
    from audit import api
    from audit.cli.terminal import Terminal, show

    chosen = {
        name: context.params[name] for name in ("config", "model", "adapter", "consistency", "device", "precision")
    }
    if repository and any(chosen.values()):
        raise api.InputError("A model repository is served as it is. Give it or --model, not both.")
    what = repository or api.ModelSettings.load(**chosen)
    with api.serve(what, http_port, grpc_port, Terminal()) as server, suppress(KeyboardInterrupt):
        show(f"Triton is ready at {server.grpc_url} and {server.http_url}. Press Ctrl-C to stop it.")
        heartbeat.stop()
        server.wait()
