"""The subcommands of `tvm-bn`. Each imports what it needs itself, so that `--help` is instant."""

import importlib.metadata
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

import tvm_bn

from ..base import progress
from ..base.errors import Error, format_shape
from ..base.files import local_path
from ..base.reports import Table, as_text, printable
from . import flags
from .flags import parse_inputs, parse_options, parse_target
from .paths import load_if_compiled, model_files, refuse_overwriting

MISMATCH, REFUSED = 1, 2

app = typer.Typer(
    help="Compile TensorFlow models, batch norm included, to native code with TVM.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tvm-bn {importlib.metadata.version('tvm-bn')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def inspect(
    model: flags.AnyModel,
    shape: flags.Shapes = None,
    output: flags.Outputs = None,
    constant: flags.Constants = None,
    signature: flags.Signature = None,
    tags: flags.Tags = None,
) -> None:
    """List inputs, outputs, batch norms and unsupported ops, and say if the model cannot be compiled."""
    from ..runtime.model import tables

    options = parse_options(shape, output, constant, signature, tags)
    with _working(f"Reading {model}"):
        compiled = load_if_compiled(model, options)
        report = as_text(tables(compiled)) if compiled else tvm_bn.inspect(model, **options)
    print(report)
    if not isinstance(report, str) and report.refusal:
        complain("warning", f"{model} cannot be compiled as it is; the report's last line says why")


@app.command()
def compile(
    model: flags.Graph,
    out: Annotated[
        Path, typer.Option("-o", metavar="PATH", parser=local_path, help="The file to write; for wasm, a folder.")
    ],
    shape: flags.Shapes = None,
    output: flags.Outputs = None,
    constant: flags.Constants = None,
    signature: flags.Signature = None,
    tags: flags.Tags = None,
    target: flags.Target = "llvm",
    tune: flags.Tune = 0,
) -> None:
    """Compile a model to one file, or for wasm to a folder."""
    from ..runtime.model import tables

    refuse_overwriting(out, model, {})
    with _working(f"Compiling {model}"):
        compiled = tvm_bn.compile(
            model, parse_target(target), tune=tune, **parse_options(shape, output, constant, signature, tags)
        )
        compiled.save(out)
    print(as_text([*tables(compiled), f"Wrote {out}."]))


@app.command()
def export(
    model: flags.Graph,
    out: Annotated[Path, typer.Option("-o", metavar="DIR", parser=local_path, help="The folder to write.")],
    target: Annotated[str, typer.Option(help="x86-64 or aarch64, both under Linux.")] = "x86-64",
    name: Annotated[str, typer.Option(help="The prefix of the files and the symbols.")] = "model",
    shape: flags.Shapes = None,
    output: flags.Outputs = None,
    constant: flags.Constants = None,
    signature: flags.Signature = None,
    tags: flags.Tags = None,
) -> None:
    """Write a model as a C library, which needs neither Python nor TVM."""
    with _working(f"Exporting {model}"):
        tvm_bn.export(model, out, target, name, **parse_options(shape, output, constant, signature, tags))
    print(as_text([f"Wrote {out}. Its {name}.h lists the inputs and outputs."]))


@app.command()
def run(
    model: flags.AnyModel,
    input: flags.Inputs = None,
    out: Annotated[
        str | None,
        typer.Option("-o", metavar="FILE|FOLDER/", help="Write the outputs to one .npz file, or one for each shard."),
    ] = None,
    batch_size: flags.BatchSize = None,
    cluster: flags.Cluster = None,
    shape: flags.Shapes = None,
    output: flags.Outputs = None,
    constant: flags.Constants = None,
    signature: flags.Signature = None,
    tags: flags.Tags = None,
    target: flags.Target = "llvm",
) -> None:
    """Run a model on data from files."""
    from ..tools.batch import bulk
    from ..tools.batch.workers import ThisProcess, on_cluster

    inputs, options = parse_inputs(input), parse_options(shape, output, constant, signature, tags)
    path = None if out is None else local_path(out)
    refuse_overwriting(path, model, inputs)
    folder = path if out and path and (out.endswith(("/", os.sep)) or path.is_dir()) else None
    if folder is None and cluster is None:
        _deliver(_run_at_once(model, parse_target(target), inputs, batch_size, options), path)
        return
    with _client(cluster) as client:
        workers = ThisProcess() if client is None else on_cluster(client)
        with _working(f"Reading {model}"):
            if compiled := load_if_compiled(model, options):
                job = bulk.Job.of_compiled(compiled, inputs, batch_size)
            else:
                from ..tools.batch import feeding

                job = feeding.job(model, parse_target(target), inputs, batch_size, workers, **options)
        if folder is None:
            _deliver(bulk.gather(job, workers), path)
            return
        kept = bulk.write_parts(job, workers, folder, model_files(model), options)
    print(as_text([f"Wrote {len(job.shards) - kept:,} part(s) to {out}, and kept {kept:,}."]))


def _run_at_once(model: Path, target: Any, inputs: Any, batch_size: int | None, options: dict[str, Any]) -> Any:
    from ..tools.data import joined

    with _working(f"Running {model}"):
        if compiled := load_if_compiled(model, options):
            batches = tvm_bn.read_batches(compiled, inputs, batch_size)
            return joined([spec.name for spec in compiled.outputs], list(map(compiled.run, batches)))
        from ..tools.batch import feeding

        return feeding.run(model, target, inputs, batch_size, **options)


def _deliver(results: dict[str, Any], out: Path | None) -> None:
    import numpy as np

    from ..base.arrays import dtype_name
    from ..tools.data import write_arrays

    if out is not None:
        write_arrays(out, results)
    rows = [
        (
            name,
            format_shape(y.shape),
            dtype_name(y.dtype),
            np.array2string(y.ravel(), sys.maxsize, precision=4, threshold=12),
        )
        for name, y in results.items()
    ]
    print(as_text([Table("Outputs", ("name", "shape", "dtype", "values"), rows), *[f"Wrote {out}."] * bool(out)]))


@app.command()
def check(
    model: flags.Graph,
    input: flags.Inputs = None,
    batch_size: flags.BatchSize = None,
    shape: flags.Shapes = None,
    output: flags.Outputs = None,
    constant: flags.Constants = None,
    signature: flags.Signature = None,
    tags: flags.Tags = None,
    target: flags.Target = "llvm",
    tolerance: Annotated[
        float | None, typer.Option(help="The error allowed, as a fraction of a channel's largest magnitude.")
    ] = None,
) -> None:
    """Compile a model and compare it with TensorFlow. Exits with 1 if they differ."""
    options = parse_options(shape, output, constant, signature, tags)
    with _working(f"Checking {model}"):
        report = tvm_bn.check(
            model,
            parse_target(target),
            inputs=parse_inputs(input),
            batch_size=batch_size,
            tolerance=tolerance,
            **options,
        )
    print(report)
    if not report.ok:
        raise typer.Exit(MISMATCH)


@app.command()
def bench(
    model: flags.AnyModel,
    input: flags.Inputs = None,
    shape: flags.Shapes = None,
    output: flags.Outputs = None,
    constant: flags.Constants = None,
    signature: flags.Signature = None,
    tags: flags.Tags = None,
    target: flags.Target = "llvm",
    profile: Annotated[bool, typer.Option("--profile", help="Also time each layer, beside this CPU's peak.")] = False,
    tune: flags.Tune = 0,
) -> None:
    """Time a model, beside TensorFlow unless it is already compiled."""
    from ..tools.timing import time_model

    options, inputs = parse_options(shape, output, constant, signature, tags), parse_inputs(input)
    # No spinner here: its thread would take a core from what is being timed.
    if compiled := load_if_compiled(model, options):
        if profile or tune:
            raise Error(f"{model} is already compiled, but --profile and --tune need the TensorFlow model")
        batch = next(tvm_bn.read_batches(compiled, inputs))
        print(f"One call takes {1e3 * time_model(compiled, batch):.4g} ms (median).")
    else:
        print(tvm_bn.bench(model, parse_target(target), inputs=inputs, profile=profile, tune=tune, **options))


@app.command()
def freeze(
    model: flags.Graph,
    out: flags.GraphOut,
    input: flags.Inputs = None,
    batch_size: flags.ReadSize = 32,
    one_pass: Annotated[
        bool, typer.Option("--one-pass", help="Read the data once, not once for each layer of depth. Approximate.")
    ] = False,
    stored: Annotated[
        bool, typer.Option("--stored", help="Use the graph's moving averages where it has them.")
    ] = False,
    cluster: flags.Cluster = None,
    shape: flags.Shapes = None,
    output: flags.Outputs = None,
    constant: flags.Constants = None,
    signature: flags.Signature = None,
    tags: flags.Tags = None,
    target: flags.Target = "llvm",
) -> None:
    """Repair batch norms that were left in training mode, with the statistics of your data."""
    options = parse_options(shape, output, constant, signature, tags)
    options |= {"batch_size": batch_size, "one_pass": one_pass, "stored": stored}
    _write_graph("freeze", model, out, target, input, cluster, options)


@app.command()
def quantize(
    model: flags.Graph,
    out: flags.GraphOut,
    input: flags.Inputs = None,
    precision: Annotated[str, typer.Option(help="int8, bfloat16 or float16.")] = "int8",
    tolerance: Annotated[
        float, typer.Option(help="The root-mean-square error allowed, as a fraction of an output's standard deviation.")
    ] = 0.05,
    batch_size: flags.ReadSize = 32,
    cluster: flags.Cluster = None,
    shape: flags.Shapes = None,
    output: flags.Outputs = None,
    constant: flags.Constants = None,
    signature: flags.Signature = None,
    tags: flags.Tags = None,
    target: flags.Target = "llvm",
) -> None:
    """Make a model smaller and faster with narrow weights and arithmetic, within an error that you choose."""
    options = parse_options(shape, output, constant, signature, tags)
    options |= {"batch_size": batch_size, "precision": precision, "tolerance": tolerance}
    _write_graph("quantize", model, out, target, input, cluster, options)


def _write_graph(
    tool: str,
    model: Path,
    out: Path,
    target: str,
    given: list[str] | None,
    cluster: str | None,
    options: dict[str, Any],
) -> None:
    refuse_overwriting(out, model, inputs := parse_inputs(given))
    # Fail now, rather than after all the passes.
    if out.is_dir() or not out.parent.is_dir():
        raise Error(f"cannot write {out}: {'it is a folder' if out.is_dir() else 'its folder does not exist'}")
    with _client(cluster) as client:
        report = getattr(tvm_bn, tool)(model, parse_target(target), inputs=inputs, client=client, **options)
    report.save(out)
    print(report, as_text([f"Wrote {out}."]), sep="\n\n")


def complain(kind: str, message: object) -> None:
    print(f"tvm-bn: {kind}: {printable(message)}", file=sys.stderr)


def _working(activity: str) -> AbstractContextManager[None]:
    return progress.shown(activity, delay=0)


def _client(cluster: str | None) -> AbstractContextManager[Any]:
    from ..tools.batch.workers import cluster_module

    return nullcontext() if cluster is None else cluster_module().connected(cluster)
