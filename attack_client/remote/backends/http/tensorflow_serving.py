"""The REST API of TensorFlow Serving: a signature's metadata, and `:predict` in the columnar format."""

from collections.abc import Mapping
from typing import Any

from pydantic import AliasPath, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from attack_client.remote.backends.external_config import ExternalModelConfig, Predictor
from attack_client.remote.backends.http.tensor_api import STRING_DATATYPE, TensorApi
from attack_client.remote.backends.http.transport import quote_segment
from attack_client.remote.backends.tensor_model import TensorSpec, select_input
from zoogate.arrays import Pixels
from zoogate.errors import NotFound, suggest_choices

_DEFAULT_SIGNATURE = "serving_default"
_DATATYPES = {"DT_FLOAT": "FP32", "DT_DOUBLE": "FP64", "DT_HALF": "FP16", "DT_STRING": STRING_DATATYPE}


class _Message(BaseModel):
    """Protobuf's JSON form has either spelling of a field's name, and writes 64-bit integers as strings."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)


class _Dimension(_Message):
    size: int = -1


class _Shape(_Message):
    dim: list[_Dimension] = []
    unknown_rank: bool = False


class _TensorInfo(_Message):
    dtype: str
    tensor_shape: _Shape = _Shape(unknown_rank=True)

    @property
    def datatype(self) -> str:
        return _DATATYPES.get(self.dtype, self.dtype.removeprefix("DT_"))


class _Signature(_Message):
    inputs: dict[str, _TensorInfo] = {}
    outputs: dict[str, _TensorInfo] = {}


class _SignatureMap(_Message):
    signature_def: dict[str, _Signature]


class _ModelMetadata(BaseModel):
    signatures: _SignatureMap = Field(validation_alias=AliasPath("metadata", "signature_def"))


class _PredictResponse(BaseModel):
    outputs: Any  # One tensor without its name, or several by name.


def create_tensorflow_predictor(api: TensorApi, name: str, config: ExternalModelConfig) -> Predictor:
    """Read the signature of the model `name`, and return its predictor. `config.version` may be a version label.

    Raise NotFound if the model lacks the signature.
    """
    path = f"v1/models/{quote_segment(name)}"
    if config.version:
        path += f"/{'versions' if config.version.isdecimal() else 'labels'}/{quote_segment(config.version)}"
    signatures = api.fetch_metadata(f"{path}/metadata", _ModelMetadata).signatures.signature_def
    signature_name = config.signature or _DEFAULT_SIGNATURE
    if signature_name not in signatures:
        raise NotFound(
            f"{name!r} has no signature {signature_name!r}.",
            code="signature_not_found",
            parameter="signature",
            value=signature_name,
            hint=f"Select one with ?signature=NAME. {suggest_choices(signature_name, signatures)}",
        )
    signature = signatures[signature_name]
    model_input = select_input(name, [_describe_input(*item, config) for item in signature.inputs.items()], config)
    output_specs = [TensorSpec(output_name, info.datatype, ()) for output_name, info in signature.outputs.items()]

    def send_images(images: Pixels | list[str], image_count: int) -> Mapping[str, Pixels]:
        """POST a batch, as an array or as base64 PNG files, to the model's `:predict` route.

        Return its outputs by name.
        """
        tensor = _nest_files(images, len(model_input.shape)) if isinstance(images, list) else images
        body = {"signature_name": signature_name, "inputs": {model_input.name: tensor}}
        outputs = api.post_images(f"{path}:predict", body, image_count, _PredictResponse).outputs
        if not isinstance(outputs, dict):
            outputs = {spec.name: outputs for spec in output_specs[:1]}
        return api.parse_outputs([(spec, outputs[spec.name]) for spec in output_specs if spec.name in outputs])

    return api.create_predictor(name, model_input, config, send_images)


def _describe_input(name: str, info: _TensorInfo, config: ExternalModelConfig) -> TensorSpec:
    """Return the name, datatype and shape of a signature's input.

    An input of unknown rank is assumed to be a batch: of files, or of images with the channels last unless `layout` is
    nchw.
    """
    if not info.tensor_shape.unknown_rank:
        shape = [dimension.size for dimension in info.tensor_shape.dim]
    elif info.datatype == STRING_DATATYPE:
        shape = [-1]
    else:
        shape = [-1, -1, -1, -1 if config.layout == "nchw" else config.channels]
    return TensorSpec(name, info.datatype, shape)


def _nest_files(files: list[str], rank: int) -> Any:
    """Return base64 `files` as a string tensor of `rank` axes, of which only the first can be longer than 1."""
    values: list[Any] = [{"b64": file} for file in files]
    for _ in range(rank - 1):
        values = [[value] for value in values]
    return values if rank else values[0]
