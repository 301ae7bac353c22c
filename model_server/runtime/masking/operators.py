"""The classes of ONNX operators that the analysis distinguishes."""

WEIGHT_OPERATORS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "FusedAttention"})
LAYOUT_OPERATORS = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)
# Their derivatives are informative for any weights, so a block of only these is never analysed.
UNSATURATED_OPERATORS = frozenset(
    {*WEIGHT_OPERATORS, *LAYOUT_OPERATORS, "DepthToSpace", "Dropout", "Pad", "Resize", "SpaceToDepth", "Split", "Tile"}
    | {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMean", "ReduceSum"}
    | {"BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "LRN"}
    | {"Elu", "Gelu", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu", "Selu", "Softplus", "FusedSilu"}
    | {"Add", "Div", "Mul", "Neg", "Sub", "Sum"}
)
# The parts of decomposed activations, normalisations and attention. They saturate only behind a large gain.
DECOMPOSITION_OPERATORS = frozenset(
    {"Erf", "HardSigmoid", "LogSoftmax", "Pow", "Reciprocal", "ReduceL2", "Softmax", "Sqrt"}
)
# Smooth and strictly monotonic: the derivative may span many orders of magnitude, but it is the right one.
MONOTONIC_OPERATORS = frozenset({"Exp", "Log", "Pow", "Reciprocal", "Sqrt"})
# Every operator of an ordinary network.
ORDINARY_OPERATORS = UNSATURATED_OPERATORS | DECOMPOSITION_OPERATORS | {"Clip", "Max", "Min", "Sigmoid", "Tanh"}
# Their outputs depend on the shape of the input, and not on its values.
SHAPE_OPERATORS = frozenset({"Shape", "Size"})
