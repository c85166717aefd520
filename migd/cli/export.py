"""The commands that write a node down: export, generate-config and checkpoint."""

import json
from pathlib import Path

from migd.cli.context import Context
from migd.consumers.slurm import gres
from migd.core.errors import BadInput, MigdError, printable, quote
from migd.core.model import faults
from migd.formats import checkpoint as checkpoints
from migd.formats import export as configs
from migd.gpu import inventory
from migd.state import names as stored_names
from migd.system import files, log


def export(context: Context) -> int:
    output_format = _format(context, "yaml", "json", "gres")
    label = context.options.config_label or "current"
    pins, short_types = bool(context.options.pins), bool(context.options.short_types)
    if pins and output_format == "gres":
        raise BadInput("--pins is for a config, so it does not go with -o gres")
    if short_types and output_format != "gres":
        raise BadInput("--short-types is for Slurm, so it needs -o gres")
    gpus = context.gpus()
    if output_format == "gres":
        notes = [f"{gpu} is left out: {gpu.fault}" for gpu in gpus if gpu.fault]
        seen = inventory.describe(context.host, gpus)
        notes += gres.empty_gpu_warnings(seen)
        text = gres.render(seen, short_types)
    else:
        notes = configs.inexpressible(gpus, pins)
        named = stored_names.named_slices(context.host, stored_names.CurrentNames)
        text = configs.render(configs.document({label: configs.current(gpus, pins, named)}), output_format)
    for note in notes:
        log.warning(note)
        if output_format != "json":
            print(f"# {printable(note)}")
    print(text, end="")
    return int(any(gpu.fault and not gpu.ignored for gpu in gpus))


def generate_config(context: Context) -> None:
    output_format = _format(context, "yaml", "json")
    gpus = context.gpus()
    for gpu in gpus:
        if gpu.fault or (gpu.mode is not None and not gpu.profiles):
            log.warning(f"{gpu} is left out: {gpu.fault or 'the driver lists its profiles only while MIG is on'}")
    labels = configs.generated(gpus)
    if not labels:
        raise MigdError("no GPU here has MIG")
    _write(context.options.output_file or "-", configs.render(configs.document(labels), output_format))


def checkpoint(context: Context) -> None:
    file = context.options.checkpoint_file
    if not file:
        raise BadInput("checkpoint needs a file to write: -f FILE")
    gpus = context.gpus()
    if lost := faults(gpus):
        raise MigdError("\n".join(lost))
    _write(file, json.dumps(checkpoints.document(gpus)) + "\n")
    (log.info if file == "-" else print)("MIG configuration checkpointed successfully")


def _format(context: Context, *valid: str) -> str:
    name = str(context.options.output_format or valid[0]).lower()
    if name not in valid:
        raise BadInput(f"unknown output format {quote(name)}; use {' or '.join(valid)}")
    return name


def _write(file: str, text: str) -> None:
    if file in ("-", "/dev/stdout"):
        return print(text, end="")
    if not Path(file).parent.is_dir():
        raise BadInput(f"cannot write {file}: there is no such folder")
    try:
        files.write(Path(file), text.encode(), named=True)
    except OSError as error:
        raise MigdError(f"cannot write {file}: {error.strerror}") from None
