"""A model on an inference server, whose input is one named tensor: the layout, the datatype and the batch limit."""

from collections.abc import Callable, Mapping, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from attack_client.remote.backends.external_config import ExternalModelConfig, Layout, Predictor
from zoogate import input_layout
from zoogate.arrays import Floats, Pixels
from zoogate.conventions import encode_integer_pixels
from zoogate.errors import InvalidInput
from zoogate.open_inference import DATATYPES

# Sends one input tensor, and returns the outputs by name. It raises InvalidInput if the server rejects the request.
type InferFunction = Callable[[Pixels], Mapping[str, Pixels]]


class TensorSpec(NamedTuple):
    name: str
    datatype: str  # As the Open Inference Protocol names it.
    shape: Sequence[int]  # A dynamic axis is -1.


def select_input(model_name: str, inputs: Sequence[TensorSpec], config: ExternalModelConfig) -> TensorSpec:
    """Return the model's only input, or raise InvalidInput if it has several.

    If the server describes none, as MLServer by default, assume FP32 with four dynamic axes.
    """
    if len(inputs) > 1:
        raise InvalidInput(
            f"{model_name!r} has {len(inputs)} inputs; only a model with one image input is supported.",
            code="multiple_inputs",
            parameter="--model",
            value=model_name,
        )
    return inputs[0] if inputs else TensorSpec(config.input or "input", "FP32", [-1] * 4)


def create_tensor_predictor(
    model_name: str, model_input: TensorSpec, config: ExternalModelConfig, infer: InferFunction
) -> Predictor:
    """Return a predictor that converts images to the layout and datatype of `model_input`, and passes them to `infer`.

    Raise InvalidInput if that input is not an image, contradicts `config`, or has a size that neither states.
    """
    layout = _resolve_layout(model_name, model_input, config)
    model = _TensorModel(layout, DATATYPES[model_input.datatype], config, infer)
    conventions = ("int8 pixels less 128",) if model_input.datatype == "INT8" else ()
    return Predictor(layout.shape, model.predict, model.max_batch_size, conventions)


class BatchLimiter:
    """No metadata states a server's request size limit, so a batch that it rejects is halved and retried."""

    def __init__(self, infer: InferFunction, max_batch_size: int) -> None:
        self._infer, self._max_batch_size = infer, max_batch_size

    def predict(self, images: Floats) -> Mapping[str, Pixels]:
        """Return the outputs of `images` by name, from as many requests as the limit requires.

        If a request of several images raises InvalidInput, the limit is halved for good, and they are sent again.
        """
        batch_size = self._max_batch_size
        if len(images) > batch_size:
            parts = [self.predict(images[start : start + batch_size]) for start in range(0, len(images), batch_size)]
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        try:
            return self._infer(images)
        except InvalidInput:
            if len(images) == 1:
                raise
        self._max_batch_size = min(self._max_batch_size, ceil(len(images) / 2))
        return self.predict(images)


class _TensorModel:
    """Sends N×C×H×W images in the layout, datatype and batch size of a server's input. Call `predict`."""

    def __init__(
        self, layout: input_layout.Layout, dtype: np.dtype, config: ExternalModelConfig, infer: InferFunction
    ) -> None:
        """Select `predict` by `layout`: for a fixed batch size, or with a limit that starts at `config.batch`."""
        self._layout, self._dtype, self._config, self._infer = layout, dtype, config, infer
        self.max_batch_size = layout.batch_size if layout.has_fixed_batch else config.batch
        self.predict: InferFunction = self._predict_fixed_batch
        if not layout.has_fixed_batch:
            self.predict = BatchLimiter(self._predict_batch, config.batch).predict

    def _predict_batch(self, pixels: Floats) -> Mapping[str, Pixels]:
        """Convert N×C×H×W `pixels` to the input's layout and datatype, send them, and return the outputs by name."""
        layout = self._layout
        if layout.channels_last:
            pixels = pixels.transpose(0, 2, 3, 1)
        if self._dtype.kind != "f":
            pixels = encode_integer_pixels(pixels * (255 if self._config.pixel_max == 1 else 1), self._dtype)
        shape = (len(pixels), *layout.image_axes) if layout.has_batch_axis else layout.image_axes
        return self._infer(np.ascontiguousarray(pixels, self._dtype).reshape(shape))

    def _predict_fixed_batch(self, images: Floats) -> dict[str, Pixels]:
        """Return the outputs of `images` by name, from one request that is padded to the fixed batch size.

        `images` must not exceed that size. The padding repeats them, and its output rows are dropped.
        """
        batch_size = self._layout.batch_size
        outputs = self._predict_batch(np.resize(images, (batch_size, *self._layout.shape)))
        return {
            name: values.reshape(1, -1) if batch_size == 1 else np.atleast_1d(values)[: len(images)]
            for name, values in outputs.items()
        }


def _resolve_layout(name: str, model_input: TensorSpec, config: ExternalModelConfig) -> input_layout.Layout:
    """Return the layout of `model_input`, completed by the size, channels and layout of `config`.

    Raise InvalidInput if it is not an image, contradicts `config`, or has a size that neither states.
    """
    dims = [size if size > 0 else None for size in model_input.shape]
    hints = input_layout.LayoutHints(
        size=config.parse_shape()[1:] if config.size else None,
        channels=None if config.channels == ExternalModelConfig.channels else config.channels,
        layout=None if config.layout == Layout.AUTO else config.layout,
    )
    description = f"{name!r} takes {model_input.datatype} of shape {list(model_input.shape)}"
    if model_input.datatype not in DATATYPES or not input_layout.is_image_input(dims, hints):
        raise InvalidInput(
            f"{description}, which is not an image with 1 or 3 channels.",
            code="not_an_image_input",
            parameter="--model",
            value=name,
        )
    layout = input_layout.infer_layout(dims, hints)
    if layout is None:
        raise InvalidInput(
            f"{description}, which contradicts the endpoint's size, channels or layout.",
            code="input_layout_conflict",
            parameter="--endpoint",
            hint="Correct or remove those settings.",
        )
    if layout.has_default_size:
        raise InvalidInput(
            f"{description}, which does not determine its input size.",
            code="input_size_required",
            parameter="size",
            hint="End the endpoint with ?size=224.",
        )
    return layout
