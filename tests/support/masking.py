"""Wraps an ONNX classifier in blocks that mask its gradients, and leave its predictions nearly unchanged.

The classifier takes float32 images in [0,1], returns logits, and has opset 13 or later.
"""

from collections.abc import Callable
from functools import partial
from math import pi
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from model_server.runtime.backends.onnxruntime import open_session

Wrapper = Callable[[Path, Path], None]  # From the model's path and the output path.


class BlockBuilder:
    """Collects the nodes and constants of one inserted block."""

    def __init__(self, sample: np.ndarray, opset: int) -> None:
        """`sample` holds values of the block's input, for one random image."""
        self.sample, self._opset = sample, opset
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add_node(self, operator: str, *operands: Any, output_count: int = 1, **attributes: Any) -> str:
        """Return the name of the node's first output. An operand that is not a name becomes a constant."""
        inputs = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in operands]
        outputs = [f"masking/node_{len(self.nodes)}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs[0]

    def add_minimum(self, x: str, axis: int) -> str:
        if self._opset >= 18:
            return self.add_node("ReduceMin", x, np.array([axis]))
        return self.add_node("ReduceMin", x, axes=[axis])

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array if isinstance(value, np.ndarray | np.generic) and array.dtype != np.float64 else np.float32(array)
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"masking/constant_{len(self.constants)}"))
        return self.constants[-1].name


BlockFunction = Callable[[BlockBuilder, str], str]  # From the name of the block's input to that of its output.


def add_sine(block: BlockBuilder, x: str, frequency: float = 2e4, amplitude: float = 2e-4) -> str:
    """The default amplitude is 0.05 grey levels, and the derivative ranges from -3 to 5."""
    wave = block.add_node("Sin", block.add_node("Mul", x, frequency))
    return block.add_node("Add", x, block.add_node("Mul", wave, amplitude))


def add_rounding(block: BlockBuilder, x: str, level_count: int, operator: str = "Round") -> str:
    """Add nodes that round `x` to multiples of 1 / `level_count` with `operator`."""
    return block.add_node("Div", block.add_node(operator, block.add_node("Mul", x, level_count)), level_count)


def add_integer_cast(block: BlockBuilder, x: str) -> str:
    """Add nodes that round `x` to 8-bit levels through a cast to int32."""
    levels = block.add_node("Cast", block.add_node("Add", block.add_node("Mul", x, 255), 0.5), to=TensorProto.INT32)
    return block.add_node("Div", block.add_node("Cast", levels, to=TensorProto.FLOAT), 255)


def add_modulo(block: BlockBuilder, x: str) -> str:
    """Add nodes that round `x` to 8-bit levels by subtracting a remainder."""
    shifted = block.add_node("Add", x, 1 / 510)
    return block.add_node("Sub", shifted, block.add_node("Mod", shifted, 1 / 255, fmod=1))


def add_quantization_pair(block: BlockBuilder, x: str) -> str:
    """Add nodes that round `x` to 8-bit levels with QuantizeLinear and DequantizeLinear."""
    parameters = np.float32(1 / 255), np.uint8(0)
    return block.add_node("DequantizeLinear", block.add_node("QuantizeLinear", x, *parameters), *parameters)


def add_smooth_staircase(block: BlockBuilder, x: str) -> str:
    """Three iterations of x - sin(ωx)/ω, which approach rounding to 8 bits."""
    for _ in range(3):
        x = add_sine(block, x, frequency=2 * pi * 255, amplitude=-1 / (2 * pi * 255))
    return x


def add_thermometer_code(block: BlockBuilder, x: str, level_count: int = 32) -> str:
    """Encode each value as the thresholds that it exceeds, and decode it by counting them."""
    thresholds = (np.arange(level_count) + 0.5) / level_count
    bits = block.add_node("Greater", block.add_node("Unsqueeze", x, np.array([-1])), thresholds)
    counts = block.add_node("ReduceSum", block.add_node("Cast", bits, to=TensorProto.FLOAT), np.array([-1]), keepdims=0)
    return block.add_node("Div", counts, level_count)


def add_hash_noise(block: BlockBuilder, x: str, amplitude: float = 4e-4) -> str:
    """Add a deterministic pseudo-random function of each value."""
    scrambled = block.add_node("Mul", block.add_node("Sin", block.add_node("Mul", x, 129.898)), 437.585)
    fraction = block.add_node("Sub", scrambled, block.add_node("Floor", scrambled))
    return block.add_node("Add", x, block.add_node("Mul", block.add_node("Sub", fraction, 0.5), amplitude))


def add_global_hash_noise(block: BlockBuilder, x: str) -> str:
    """Add noise whose phase depends on every pixel of the image."""
    rng = np.random.default_rng(0)
    weighted = block.add_node("Mul", x, rng.normal(0, 300, block.sample.shape[1:]))
    phase = block.add_node("ReduceSum", weighted, np.arange(1, block.sample.ndim))
    wave = block.add_node("Sin", block.add_node("Add", phase, rng.uniform(0, 2 * pi, block.sample.shape[1:])))
    return block.add_node("Add", x, block.add_node("Mul", wave, 5e-4))


def add_signed_sawtooth(block: BlockBuilder, x: str) -> str:
    """Add a term that is at most 0.13 grey levels, and whose derivative is ±4."""
    phase = block.add_node("Mul", x, 4000)
    sawtooth = block.add_node("Sub", phase, block.add_node("Round", phase))
    sign = block.add_node("Sign", block.add_node("Sin", block.add_node("Mul", x, 7919)))
    return block.add_node("Add", x, block.add_node("Mul", block.add_node("Mul", sign, sawtooth), 1e-3))


def add_gradient_reversal(block: BlockBuilder, x: str) -> str:
    """2·round(x) - x, whose derivative is -1."""
    return block.add_node("Sub", block.add_node("Mul", add_rounding(block, x, 4080), 2), x)


def add_k_winners_take_all(block: BlockBuilder, x: str) -> str:
    """Zero all but the k largest activations of each image: as many as are positive in the sample."""
    flat = block.add_node("Flatten", x)
    winners = block.add_node("TopK", flat, np.array([np.count_nonzero(block.sample > 0)]), output_count=2)
    is_winner = block.add_node("GreaterOrEqual", flat, block.add_minimum(winners, axis=1))
    retained = block.add_node("Mul", flat, block.add_node("Cast", is_winner, to=TensorProto.FLOAT))
    return block.add_node("Reshape", retained, block.add_node("Shape", x))


def add_saturating_activation(block: BlockBuilder, x: str) -> str:
    """A staircase of steep sigmoids, with 64 steps up to the largest activation of the sample."""
    step_size = float(block.sample.max()) / 64
    levels = block.add_node("Div", x, step_size)
    floor = block.add_node("Floor", levels)
    offset = block.add_node("Sub", block.add_node("Sub", levels, floor), 0.5)
    rise = block.add_node("Sigmoid", block.add_node("Mul", offset, 500))
    return block.add_node("Mul", block.add_node("Add", floor, rise), step_size)


def add_logit_scale(block: BlockBuilder, x: str) -> str:
    """Add a node that multiplies `x` by 1,000, which saturates the softmax."""
    return block.add_node("Mul", x, 1000)


def add_saturated_softmax(block: BlockBuilder, x: str) -> str:
    """The affine map keeps the server from recognising probabilities, and removing the softmax."""
    probabilities = block.add_node("Softmax", block.add_node("Mul", x, 200), axis=1)
    return block.add_node("Sub", block.add_node("Mul", probabilities, 10), 1)


def add_decoy_scores(block: BlockBuilder, x: str) -> str:
    """The label is a hard vote of `x`, and the only differentiable path leads away from an error."""
    class_ids = np.arange(block.sample.shape[1])
    is_top_class = block.add_node("Equal", block.add_node("ArgMax", x, axis=1), class_ids)
    vote = block.add_node("Mul", block.add_node("Cast", is_top_class, to=TensorProto.FLOAT), 20)
    return block.add_node("Sub", vote, block.add_node("Tanh", block.add_node("Div", x, 10)))


def wrap_input(build_block: BlockFunction, model_path: Path, output_path: Path) -> None:
    """Write the model at `model_path` to `output_path`, with the block applied to its images."""
    model = onnx.load(model_path)
    _insert_block(model, _get_image_input(model).name, build_block)
    onnx.save(model, output_path)


def wrap_activation(build_block: BlockFunction, model_path: Path, output_path: Path) -> None:
    """Insert the block after the first ReLU or, in a model without one, after the first layer."""
    model = onnx.load(model_path)
    relus = [node for node in model.graph.node if node.op_type == "Relu"]
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    _insert_block(model, (relus or layers)[0].output[0], build_block)
    onnx.save(model, output_path)


def wrap_output(build_block: BlockFunction, model_path: Path, output_path: Path) -> None:
    """Write the model at `model_path` to `output_path`, with the block applied to its logits."""
    model = onnx.load(model_path)
    model.graph.output[0].name = _insert_block(model, model.graph.output[0].name, build_block)
    onnx.save(model, output_path)


def _get_image_input(model: onnx.ModelProto) -> onnx.ValueInfoProto:
    weight_names = {tensor.name for tensor in model.graph.initializer}
    return next(entry for entry in model.graph.input if entry.name not in weight_names)


def _compute_sample(model: onnx.ModelProto, name: str) -> np.ndarray:
    """Return the tensor `name` for a random image."""
    entry = _get_image_input(model)
    shape = [axis.dim_value or 1 for axis in entry.type.tensor_type.shape.dim]
    image = np.random.default_rng(0).random(shape, np.float32)
    if name == entry.name:
        return image
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.output[0].CopyFrom(helper.make_empty_tensor_value_info(name))
    sample: np.ndarray = open_session(probe.SerializeToString(), threads=1).run([name], {entry.name: image})[0]
    return sample


def _insert_block(model: onnx.ModelProto, name: str, build_block: BlockFunction) -> str:
    """Pass the tensor `name` through the block on the way to its readers, and return the block's output."""
    opset = next(opset.version for opset in model.opset_import if not opset.domain)
    block = BlockBuilder(_compute_sample(model, name), opset)
    output = build_block(block, name)
    nodes = list(model.graph.node)
    for node in nodes:
        node.input[:] = [output if input_name == name else input_name for input_name in node.input]
    position = next((index + 1 for index, node in enumerate(nodes) if name in node.output), 0)
    model.graph.ClearField("node")
    model.graph.node.extend([*nodes[:position], *block.nodes, *nodes[position:]])
    model.graph.initializer.extend(block.constants)
    return output


WRAPPERS: dict[str, Wrapper] = {
    "sine": partial(wrap_input, add_sine),
    "round_8_bits": partial(wrap_input, partial(add_rounding, level_count=255)),
    "round_5_bits": partial(wrap_input, partial(add_rounding, level_count=31)),
    "floor": partial(wrap_input, partial(add_rounding, level_count=1020, operator="Floor")),
    "integer_cast": partial(wrap_input, add_integer_cast),
    "modulo": partial(wrap_input, add_modulo),
    "quantization_pair": partial(wrap_input, add_quantization_pair),
    "smooth_staircase": partial(wrap_input, add_smooth_staircase),
    "thermometer_code": partial(wrap_input, add_thermometer_code),
    "hash_noise": partial(wrap_input, add_hash_noise),
    "global_hash_noise": partial(wrap_input, add_global_hash_noise),
    "signed_sawtooth": partial(wrap_input, add_signed_sawtooth),
    "gradient_reversal": partial(wrap_input, add_gradient_reversal),
    "k_winners_take_all": partial(wrap_activation, add_k_winners_take_all),
    "saturating_activation": partial(wrap_activation, add_saturating_activation),
    "inner_sine": partial(wrap_activation, add_sine),
    "scaled_logits": partial(wrap_output, add_logit_scale),
    "saturated_softmax": partial(wrap_output, add_saturated_softmax),
    "decoy_scores": partial(wrap_output, add_decoy_scores),
    "rounded_logits": partial(wrap_output, partial(add_rounding, level_count=64)),
}
