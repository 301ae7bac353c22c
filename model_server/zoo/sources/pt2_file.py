"""The source FILE.pt2, written by torch.export.save."""

import io
import json
import zipfile
from pathlib import Path

import torch
from torch.export.passes import move_to_device_pass

from model_server.zoo.canonical import CanonicalModel, SourceMetadata
from model_server.zoo.canonical.errors import convert_errors, create_not_classifier_error
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources.files import validate_model_file
from model_server.zoo.sources.torch_export import convert_module_with_example
from zoogate.errors import InvalidInput


def load_model(name: str, options: ImportOptions) -> CanonicalModel:
    """Read the .pt2 file at the path `name`, and return its canonical form.

    Raise InvalidInput if it contains code, takes several inputs, or was exported in training mode.
    """
    options.reject_options(("weights",), "a .pt2 file, which has its own weights")
    path = validate_model_file(name)
    hint = "Write it with torch.export.save, from a model on the CPU."
    with convert_errors(f"{path} is not a valid .pt2 file", code="invalid_model_file", hint=hint):
        _reject_embedded_code(path)
        with path.open("rb") as file:
            program = move_to_device_pass(torch.export.load(file), "cpu")
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1 or not isinstance(inputs[0], torch.Tensor):
        raise create_not_classifier_error(f"it takes {len(inputs)} inputs, not one image")
    if program.graph_signature.buffers_to_mutate or any(map(_is_in_training_mode, program.graph.nodes)):
        raise InvalidInput(
            f"{path} was exported in training mode.",
            code="exported_in_training_mode",
            value=path,
            hint="Call model.eval() before torch.export.export.",
        )
    shape = [size if isinstance(size, int) else size.node.hint for size in inputs[0].shape]
    example = torch.ones(shape, dtype=inputs[0].dtype)
    return convert_module_with_example(program.module(), example, options, SourceMetadata(), program)


def _is_in_training_mode(node: torch.fx.Node) -> bool:
    """Return whether `node` is dropout or batch normalization with its training flag set."""
    if not any(name in str(node.target) for name in ("dropout", "batch_norm")) or not hasattr(node.target, "_schema"):
        return False
    parameter_names = [parameter.name for parameter in node.target._schema.arguments]
    arguments = dict(zip(parameter_names, node.args, strict=False))
    return bool(arguments.get("train") or arguments.get("training"))


def _reject_embedded_code(path: Path) -> None:
    """Raise InvalidInput if the archive has pickled objects or compiled code, which torch.export.load would run."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if _contains_code(archive, member):
                raise InvalidInput(
                    f"{path} contains Python objects or compiled code ({member.filename}) that would run when loaded.",
                    code="unsafe_model_file",
                    value=path,
                    hint="Export a model with plain tensors only, or use ONNX.",
                )


def _contains_code(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    """Return whether loading `member` of a .pt2 archive could run code, as a pickle or a compiled library can."""
    name = member.filename.lower()
    if name.endswith(("_weights_config.json", "_constants_config.json")):
        payloads = json.loads(archive.read(member))["config"].values()
        return any(
            payload["use_pickle"] or not payload["path_name"].startswith(("weight_", "tensor_")) for payload in payloads
        )
    is_pickle = name.endswith(".pt") or Path(name).name.startswith(("serialized_s", "serialized_c"))
    if is_pickle and member.file_size:
        try:
            torch.load(io.BytesIO(archive.read(member)), map_location="cpu", weights_only=True)
        except Exception:  # After any failure, torch would retry without `weights_only`.
            return True
    return "/aotinductor/" in name
