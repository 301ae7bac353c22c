"""The REST binding of the Open Inference Protocol (KServe v2), which KServe, Triton and MLServer implement."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from attack_client.remote.backends.external_config import ExternalModelConfig, Predictor
from attack_client.remote.backends.http.tensor_api import TensorApi
from attack_client.remote.backends.http.transport import quote_segment
from attack_client.remote.backends.tensor_model import TensorSpec, select_input
from zoogate.arrays import Pixels


class _Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    data: Any = None  # Flat or nested, in row-major order.

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.datatype, self.shape)


class _ModelMetadata(BaseModel):
    name: str
    inputs: list[_Tensor] | None = None


class _InferenceResponse(BaseModel):
    outputs: list[_Tensor]


def create_kserve_predictor(api: TensorApi, name: str, config: ExternalModelConfig) -> Predictor:
    """Fetch the metadata of the model `name`, and return a predictor that posts images to its `infer` route."""
    path = f"v2/models/{quote_segment(name)}"
    if config.version:
        path += f"/versions/{quote_segment(config.version)}"
    metadata = api.fetch_metadata(path, _ModelMetadata)
    model_input = select_input(name, [tensor.spec for tensor in metadata.inputs or ()], config)

    def send_images(images: Pixels | list[str], image_count: int) -> Mapping[str, Pixels]:
        """POST a batch, as an array or as base64 PNG files, to the model's `infer` route.

        Return its outputs by name.
        """
        tensor: dict[str, Any] = {"name": model_input.name, "datatype": model_input.datatype}
        if isinstance(images, list):
            shape = [image_count, *[1] * (len(model_input.shape) - 1)]
            tensor |= {"shape": shape, "data": images, "parameters": {"content_type": "base64"}}
        else:
            tensor |= {"shape": images.shape, "data": images.ravel()}
        response = api.post_images(f"{path}/infer", {"inputs": [tensor]}, image_count, _InferenceResponse)
        return api.parse_outputs([(output.spec, output.data) for output in response.outputs])

    return api.create_predictor(name, model_input, config, send_images)
