"""Infers the input format that a source expects, and adds the nodes that convert canonical images to it."""

from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from model_server.zoo.canonical.errors import create_not_classifier_error
from model_server.zoo.canonical.graph_editor import VALUE_PRESERVING_OPERATORS, Array, GraphEditor, get_attribute
from model_server.zoo.canonical.graph_passes import OTHER_FLOAT_TYPES
from model_server.zoo.import_options import ImportOptions
from zoogate.conventions import INT8_PIXEL_OFFSET, encode_integer_pixels
from zoogate.errors import InvalidInput
from zoogate.input_layout import Layout, LayoutHints, infer_layout, is_image_input

INPUT_NAME = "images"

_BYTE_TYPES = (TensorProto.UINT8, TensorProto.INT8)
_DATA_MOVEMENT_OPERATORS = VALUE_PRESERVING_OPERATORS | {"Transpose", "Gather", "Slice", "Split", "Concat"}
_MIN_BYTE_SCALE_CONSTANT = 20  # A larger mean or divisor is plausible only for pixels in [0,255].


@dataclass(frozen=True)
class InputAdapter:
    """How a canonical image becomes the source's input."""

    layout: Layout
    element_type: int  # A TensorProto.DataType.
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    pixel_max: float
    bgr: bool
    assumptions: tuple[str, ...]

    def create_feed(self, image: Array) -> Array:
        """Return the source's input for one canonical image, repeated to fill a fixed batch.

        This is the NumPy equivalent of `prepend_input_nodes`, so the equivalence check tests those nodes too.
        """
        dtype = helper.tensor_dtype_to_np_dtype(self.element_type)
        pixels = (image - _to_channel_array(self.mean or (0,))) / _to_channel_array(self.std or (1,))
        pixels = pixels * np.float32(self.pixel_max)
        if self.bgr:
            pixels = pixels[::-1]
        if self.layout.channels_last:
            pixels = pixels.transpose(1, 2, 0)
        if self.element_type in _BYTE_TYPES:
            pixels = encode_integer_pixels(pixels, dtype)
        return np.stack([pixels] * self.layout.batch_size).reshape(self.layout.source_shape).astype(dtype)


def infer_input_adapter(model: ModelProto, options: ImportOptions) -> InputAdapter:
    """Return the layout, pixel range and normalization that `model` expects, from its graph and `options`.

    Raise InvalidInput for an option that contradicts the input's channels or 8-bit type.
    """
    image_input = _get_image_input(model)
    element_type = image_input.type.tensor_type.elem_type
    layout = _infer_input_layout(image_input, options)
    if layout.shape[0] == 1 and (options.bgr or len(options.mean or ()) > 1 or len(options.std or ()) > 1):
        raise InvalidInput(
            "The model's input has one channel.",
            code="option_not_applicable",
            hint="Give --mean and --std one value each, and remove --bgr.",
        )
    if element_type in _BYTE_TYPES:
        if options.mean or options.std or options.pixel_max == 1:
            raise InvalidInput(
                "The model takes 8-bit pixels, so --mean, --std and --pixel-max 1 cannot apply.",
                code="option_not_applicable",
            )
        pixel_max = 255.0
        pixel_assumptions = ["int8 pixels less 128" if element_type == TensorProto.INT8 else "uint8 pixels"]
    else:
        pixel_max, pixel_assumptions = _infer_float_pixel_range(model, options)
    assumptions = (*layout.assumptions, *pixel_assumptions)
    return InputAdapter(layout, element_type, options.mean, options.std, pixel_max, bool(options.bgr), assumptions)


def is_byte_input(model: ModelProto) -> bool:
    """Return whether the model's input is uint8 or int8."""
    return model.graph.input[0].type.tensor_type.elem_type in _BYTE_TYPES


def normalizes_input(model: ModelProto) -> bool:
    """Return whether the graph applies a Sub or an Add to its input, after only data movement, casts and scaling."""
    skipped_operators = _DATA_MOVEMENT_OPERATORS | {"Cast", "Mul", "Div"}
    consumers = _find_first_consumers(GraphEditor(model), model.graph.input[0].name, skipped_operators)
    return any(node.op_type in ("Sub", "Add") for node in consumers)


def prepend_input_nodes(model: ModelProto, adapter: InputAdapter, *, batchable: bool) -> None:
    """Give `model` the canonical input, in place, and insert the nodes that convert it as `adapter` describes.

    Unless `batchable`, that input is one image, which is repeated to fill the source's fixed batch.
    """
    editor = GraphEditor(model)
    editor.insert_index = 0
    layout = adapter.layout
    source_input_name = model.graph.input[0].name
    pixels = INPUT_NAME
    if adapter.mean:
        pixels = editor.add_node("Sub", pixels, editor.add_constant(_to_channel_array(adapter.mean)))
    if adapter.std:
        pixels = editor.add_node("Div", pixels, editor.add_constant(_to_channel_array(adapter.std)))
    if adapter.pixel_max != 1:
        pixels = editor.add_node("Mul", pixels, editor.add_constant(adapter.pixel_max))
    if adapter.bgr:
        pixels = editor.add_gather(pixels, [2, 1, 0], axis=1)
    if layout.channels_last:
        pixels = editor.add_node("Transpose", pixels, perm=[0, 2, 3, 1])
    if not batchable and layout.batch_size > 1:
        pixels = editor.add_node("Concat", *[pixels] * layout.batch_size, axis=0)
    if len(layout.source_shape) != 4:
        pixels = editor.add_reshape(pixels, (-1, *layout.image_axes) if batchable else layout.source_shape)
    if adapter.element_type == TensorProto.INT8:
        pixels = editor.add_node("Sub", pixels, editor.add_constant(INT8_PIXEL_OFFSET))
    # A graph that only casts its bytes to float needs no rounding, and so keeps its gradient.
    if adapter.element_type in _BYTE_TYPES and not _is_only_cast_to_float(editor, source_input_name):
        pixels = editor.add_node("Floor", editor.add_node("Add", pixels, editor.add_constant(0.5)))
        pixels = editor.add_node("Cast", pixels, to=adapter.element_type)
    editor.add_node("Identity", pixels, output=source_input_name)
    shape = ("N" if batchable else 1, *layout.shape)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, shape))


def _to_channel_array(values: tuple[float, ...]) -> Array:
    """Return one value or three as a C×1×1 float32 array, which broadcasts over an image."""
    return np.array(values, np.float32).reshape(-1, 1, 1)


def _get_image_input(model: ModelProto) -> ValueInfoProto:
    """Return the graph's only input. Raise InvalidInput if there are several, or its type cannot hold pixels."""
    inputs = model.graph.input
    if len(inputs) != 1:
        names = ", ".join(value.name for value in inputs[:5])
        raise create_not_classifier_error(f"it takes {len(inputs)} inputs ({names}), not one image")
    image_input: ValueInfoProto = inputs[0]
    element_type = image_input.type.tensor_type.elem_type
    if element_type not in (TensorProto.FLOAT, *OTHER_FLOAT_TYPES, *_BYTE_TYPES):
        type_name = TensorProto.DataType.Name(element_type).lower()
        raise create_not_classifier_error(f"its input {image_input.name!r} has type {type_name}, as tokens do")
    return image_input


def _infer_input_layout(image_input: ValueInfoProto, options: ImportOptions) -> Layout:
    """Return the axes of `image_input`, from its declared shape and --size, --channels and --layout.

    Raise InvalidInput if it is not an image, or if they contradict each other.
    """
    tensor_type = image_input.type.tensor_type
    dims: list[int | None] = [None] * 4
    if tensor_type.HasField("shape"):
        dims = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor_type.shape.dim]
    shape_text = "×".join(str(dim or "?") for dim in dims) or "a scalar"
    layout_hints = LayoutHints(options.size, options.channels, options.layout)
    if not is_image_input(dims, layout_hints):
        raise create_not_classifier_error(f"its input is {shape_text}, which is not an image with 1 or 3 channels")
    layout = infer_layout(dims, layout_hints)
    if layout is None:
        raise InvalidInput(
            f"The model's input is {shape_text}, which contradicts --size, --channels or --layout.",
            code="input_shape_mismatch",
        )
    return layout


def _infer_float_pixel_range(model: ModelProto, options: ImportOptions) -> tuple[float, list[str]]:
    """Return `pixel_max` for a floating-point input, and phrases for the operator about its range and normalization.

    It is --pixel-max if given, 255 if the graph's first operation implies that range, and otherwise 1.
    """
    editor = GraphEditor(model)
    consumers = _find_first_consumers(editor, model.graph.input[0].name, _DATA_MOVEMENT_OPERATORS | {"Cast"})
    pixel_max = options.pixel_max or (255.0 if any(_implies_byte_range(editor, node) for node in consumers) else 1.0)
    has_normalization_options = bool(options.mean or options.std)
    assumptions = []
    if options.pixel_max is None and (pixel_max == 255 or not has_normalization_options):
        assumptions.append(f"pixels in [0,{pixel_max:g}]")
    if not normalizes_input(model):
        if not has_normalization_options:
            assumptions.append("no --mean or --std")
    elif has_normalization_options:
        assumptions.append("--mean and --std precede the graph's own normalization")
    else:
        assumptions.append("the graph normalizes its input")
    return pixel_max, assumptions


def _find_first_consumers(editor: GraphEditor, name: str, skipped_operators: frozenset[str]) -> list[NodeProto]:
    """Return the first nodes, other than `skipped_operators`, that compute with the values of the tensor `name`."""
    consumers = []
    for node in editor.get_consumers(name):
        if node.op_type in skipped_operators:
            for output_name in node.output:
                consumers += _find_first_consumers(editor, output_name, skipped_operators)
        elif node.op_type != "Shape":
            consumers.append(node)
    return consumers


def _is_only_cast_to_float(editor: GraphEditor, name: str) -> bool:
    """Return whether every use of the tensor `name`, after any data movement, is a cast to float32."""
    consumers = _find_first_consumers(editor, name, _DATA_MOVEMENT_OPERATORS)
    return all(node.op_type == "Cast" and get_attribute(node, "to") == TensorProto.FLOAT for node in consumers)


def _implies_byte_range(editor: GraphEditor, node: NodeProto) -> bool:
    """Return whether `node`, as the first operation on the pixels, is plausible only for the range [0,255]."""
    operand = next((value for value in map(editor.get_constant, node.input) if value is not None), None)
    if operand is None or operand.size == 0:
        return False
    magnitude = float(np.abs(operand.astype(np.float32)).mean())
    if node.op_type == "QuantizeLinear":
        return magnitude > 0.5  # The operand is the quantization step.
    if node.op_type == "Mul":
        return 0 < magnitude < 1 / _MIN_BYTE_SCALE_CONSTANT
    return node.op_type in ("Sub", "Add", "Div") and magnitude > _MIN_BYTE_SCALE_CONSTANT
