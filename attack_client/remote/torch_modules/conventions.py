"""Finds how a module is called: its input's layout and dtype, and the output that holds the class scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from attack_client.remote.torch_modules.adapter import CallConvention, InputLayout, ModuleAdapter
from zoogate.arrays import Floats, Ints
from zoogate.errors import InvalidInput, suggest_choices

_PROBABILITY_SUM_TOLERANCE = 0.02  # It covers bfloat16.


@dataclass(frozen=True)
class ModuleOptions:
    """What the caller states about a module. The fields are the keywords of `evaluate`."""

    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    output: str | int | None = None
    is_channels_last: bool = False  # Whether the caller's images are N×H×W×C.


# Maps a class count to some images and their labels. It returns None without labels, or if a label exceeds the count.
type ExampleReader = Callable[[int], tuple[Floats, Ints] | None]


class _Candidate(NamedTuple):
    adapter: ModuleAdapter
    class_count: int


@torch.no_grad()
def create_adapter(
    module: nn.Module, probes: Tensor, options: ModuleOptions, read_examples: ExampleReader
) -> ModuleAdapter:
    """Return an adapter with the input layout, the dtype and the output that give class scores for `probes`.

    If several do, the accuracy on the images of `read_examples` decides. Raise InvalidInput if none does, or if the
    choice of output is ambiguous.
    """
    mean = _parse_channel_values(options.mean, "mean", probes)
    std = _parse_channel_values(options.std, "std", probes)
    layouts = [InputLayout.NHWC, InputLayout.NCHW] if options.is_channels_last else [InputLayout.NCHW]
    candidates: list[_Candidate] = []
    errors = []
    for layout in (*layouts, InputLayout.NHW):
        if layout == InputLayout.NHW and (candidates or probes.shape[1] > 1):
            continue
        try:
            candidates += _list_candidates(ModuleAdapter(module, CallConvention(layout), mean, std), probes, options)
        except InvalidInput as error:
            errors.append(error)
    if not candidates:
        raise next((error for error in errors if error.code != "module_failed"), errors[0])
    adapter = _select_candidate(candidates, probes.device, read_examples).adapter
    try:
        adapter(probes[:1])
    except InvalidInput:
        adapter.convention = replace(adapter.convention, rejects_single_image=True)
    return adapter


def _parse_channel_values(values: float | Sequence[float] | None, parameter: str, probes: Tensor) -> Tensor | None:
    """Return `values`, one number or one per channel, as a 1×1×1 or C×1×1 tensor like `probes`. None stays None.

    `parameter` is "mean" or "std". Raise InvalidInput unless they are finite and, for "std", positive.
    """
    if values is None:
        return None
    channel_count = probes.shape[1]
    error = InvalidInput(
        f"{parameter} must be one {'positive' if parameter == 'std' else 'finite'} number, "
        f"or {channel_count} of them; got {values!r}.",
        code="invalid_normalization",
        parameter=parameter,
        hint="It applies to pixels in [0,1].",
    )
    try:
        tensor = torch.as_tensor(values).detach().to(probes, copy=True).reshape(-1, 1, 1)
    except TypeError, ValueError, RuntimeError:
        raise error from None
    if (
        len(tensor) not in (1, channel_count)
        or not tensor.isfinite().all()
        or (parameter == "std" and tensor.min() <= 0)
    ):
        raise error
    return tensor


def _list_candidates(adapter: ModuleAdapter, probes: Tensor, options: ModuleOptions) -> list[_Candidate]:
    """Return a candidate for each output that may hold the class scores, with the layout of `adapter`.

    Raise InvalidInput if there is none.
    """
    outputs, image_count = _find_input_format(adapter, probes)
    scores_by_name = {
        name: tensor.float().reshape(image_count, -1)
        for name, tensor in outputs.items()
        if _has_score_shape(tensor, image_count)
    }
    if not scores_by_name:
        shapes = ", ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in outputs.values())
        raise InvalidInput(
            f"the module returned no class scores for a batch of {image_count}; got {shapes or 'no tensor'}.",
            code="invalid_output_shape",
            parameter="model",
            hint="Return a float tensor of shape N×classes. For a single logit z of shape N×1, "
            "return torch.cat([torch.zeros_like(z), z], 1). For labels or NumPy scores, use attack_client.wrap.",
        )
    candidates = []
    for name in _select_output_names(list(scores_by_name), list(outputs), options.output):
        scores = scores_by_name[name]
        is_distribution = bool(scores.min() >= 0 and (scores.sum(dim=1) - 1).abs().max() < _PROBABILITY_SUM_TOLERANCE)
        convention = replace(adapter.convention, output_name=name, returns_probabilities=is_distribution)
        selected_adapter = ModuleAdapter(adapter.module, convention, adapter.mean, adapter.std)
        candidates.append(_Candidate(selected_adapter, scores.shape[1]))
    return sorted(candidates, key=lambda candidate: candidate.adapter.convention.returns_probabilities)


def _find_input_format(adapter: ModuleAdapter, probes: Tensor) -> tuple[dict[str, Tensor], int]:
    """Set in `adapter` the first dtype that the module accepts. Return its outputs by name, and their batch size.

    It tries float32 and then the module's own dtypes, on all `probes` and then on one. Raise InvalidInput if all fail.
    """
    tensors = chain(adapter.module.parameters(), adapter.module.buffers())
    dtypes = dict.fromkeys([torch.float32, *(tensor.dtype for tensor in tensors if tensor.is_floating_point())])
    errors = []
    for images in (probes, probes[:1]):
        for dtype in dtypes:
            adapter.convention = replace(adapter.convention, dtype=dtype)
            try:
                return adapter.compute_outputs(images), len(images)
            except InvalidInput as error:
                errors.append(error)
    raise errors[len(dtypes) - 1]  # That of a whole batch, in the dtype of the module's own tensors.


def _has_score_shape(tensor: Tensor, image_count: int) -> bool:
    """Return whether `tensor` is floating-point and `image_count`×classes, apart from axes of size 1."""
    axes = [size for size in tensor.shape if size != 1]
    batch_axes = [image_count] if image_count > 1 else []
    return tensor.is_floating_point() and bool(axes) and axes[:-1] == batch_axes


def _select_output_names(score_names: list[str], all_names: list[str], requested: str | int | None) -> list[str]:
    """Return the names of the outputs to try: `requested`, or else "logits" if present, or else all `score_names`.

    `score_names` are those of `all_names` with the shape of class scores, and an integer `requested` may index
    `all_names`. Raise InvalidInput if `requested` is not among `score_names`.
    """
    if requested is None:
        return ["logits"] if "logits" in score_names else score_names
    is_index = isinstance(requested, int) and str(requested) not in all_names and abs(requested) < len(all_names)
    name = all_names[int(requested)] if is_index else str(requested)
    if name not in score_names:
        raise InvalidInput(
            f"the module has no output {requested!r} of shape N×classes.",
            code="unknown_output",
            parameter="output",
            value=requested,
            hint=suggest_choices(name, score_names) if any(score_names) else "It has one output, so omit `output`.",
        )
    return [name]


def _select_candidate(candidates: list[_Candidate], device: torch.device, read_examples: ExampleReader) -> _Candidate:
    """Return the candidate that is most accurate on the labelled examples.

    Raise InvalidInput if a different output is at least half as accurate, unless it appears to be the best one's
    softmax.
    """
    if len(candidates) == 1:
        return candidates[0]
    correct_masks = [_compute_correct_mask(candidate, device, read_examples) for candidate in candidates]
    correct_counts = [int(mask.sum()) for mask in correct_masks]
    best_index = correct_counts.index(max(correct_counts))
    best, best_mask = candidates[best_index], correct_masks[best_index]
    for candidate, mask in zip(candidates, correct_masks, strict=True):
        convention = candidate.adapter.convention
        is_other_output = convention.output_name != best.adapter.convention.output_name
        is_own_softmax = convention.returns_probabilities and best_mask.any() and mask.equal(best_mask)
        if is_other_output and not is_own_softmax and 2 * mask.sum() >= best_mask.sum():
            names = sorted({candidate.adapter.convention.output_name for candidate in candidates})
            raise InvalidInput(
                f"the module has several outputs that may be its class scores: {', '.join(names)}.",
                code="output_name_required",
                parameter="output",
                value=names,
                hint="Select one by its name or index, with `output=`.",
            )
    return best


def _compute_correct_mask(candidate: _Candidate, device: torch.device, read_examples: ExampleReader) -> Tensor:
    """Return which labelled examples `candidate` classifies correctly. It is empty if there are none."""
    examples = read_examples(candidate.class_count)
    if examples is None:
        return torch.zeros(0, dtype=torch.bool)
    images, labels = (torch.tensor(array, device=device) for array in examples)
    try:
        logits = candidate.adapter(images)
    except InvalidInput:  # The module takes one image at a time.
        logits = torch.cat([candidate.adapter(image) for image in images.split(1)])
    is_correct: Tensor = logits.argmax(dim=1) == labels
    return is_correct.cpu()
