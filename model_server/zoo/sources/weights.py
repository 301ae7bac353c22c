"""Finds a model's weights among a checkpoint's tensors, by the suffixes of their names and by their shapes."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile

import torch

from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources.checkpoint import CONTAINER_SEPARATOR, StateDict
from zoogate.errors import InvalidInput, suggest_choices
from zoogate.formatting import format_count

# DataParallel and torch.compile insert these into names at any depth.
_WRAPPER_ATTRIBUTES = ("module", "_orig_mod")
_NORMALIZATION_NAME = re.compile(r"(^|[._/])(?<!running_)(mean|std|mu|sigma)$", re.IGNORECASE)


@dataclass(frozen=True)
class _Candidate:
    """The checkpoint's tensors under `file_prefix`, paired with the model's under `model_prefix`."""

    file_prefix: str
    model_prefix: str
    paths: dict[str, str]  # From a name in the model to a path in the checkpoint.

    @property
    def key(self) -> str:
        """The value of --weights-key that selects this candidate: `file_prefix` with dots, or "." for the top level."""
        return _join_with_dots(self.file_prefix).rstrip(".") or "."


def load_weights(model: torch.nn.Module, state: StateDict, options: ImportOptions) -> list[str]:
    """Load the one set of weights in `state` that fits `model`, and return the assumptions made.

    Raise InvalidInput if a tensor is missing, has another shape or implies a larger architecture, if several sets fit,
    or if normalization constants would go unused. Other extra tensors are ignored.
    """
    candidate = _select_candidate(model, state, options.weights_key)
    model_state = model.state_dict()
    weights = {name: state[path] for name, path in candidate.paths.items()}
    for name, tensor in weights.items():
        if name in model_state and not _has_shape_of(tensor, model_state[name]):
            shapes = f"{list(tensor.shape)} in the file and {list(model_state[name].shape)} in the model"
            raise _create_mismatch_error(f"{name} is {shapes}", "weight_shape_mismatch", name)
    missing_names, unexpected_names = model.load_state_dict(weights, strict=False)
    # A wrapper's own buffers, such as its normalization constants, keep their initial values.
    missing_names = [name for name in missing_names if name.startswith(candidate.model_prefix) or ".running_" in name]
    if missing_names:
        reason = f"it lacks {format_count(len(missing_names), 'tensor')}, such as {missing_names[0]}"
        raise _create_mismatch_error(reason, "missing_weights", missing_names[0])
    extra_names = [name for name in unexpected_names if _extends_model(name, candidate.model_prefix, model)]
    if extra_names:
        reason = f"it has {format_count(len(extra_names), 'unexpected tensor')}, such as {extra_names[0]}"
        raise _create_mismatch_error(reason, "unexpected_weights", extra_names[0])

    container = "".join(candidate.file_prefix.rpartition(CONTAINER_SEPARATOR)[:2])
    loaded_paths = {path for name, path in candidate.paths.items() if name not in unexpected_names}
    unused_paths = [path for path in state if path.startswith(container) and path not in loaded_paths]
    if not (options.mean or options.std):
        _reject_unused_normalization({path: state[path] for path in unused_paths}, model_state)
    assumptions = [f"weights from {candidate.key!r}"] if candidate.file_prefix else []
    if unused_paths:
        assumptions.append(f"{len(unused_paths)} of the file's tensors unused, such as {unused_paths[0]}")
    return assumptions


def count_classes(state: StateDict, classifier_name: str, options: ImportOptions) -> int | None:
    """Return the length of the tensor in `state` whose name ends in `classifier_name`, such as `fc.weight`, or None.

    Of several, one under --weights-key is preferred, and then the one with the shortest path.
    """
    paths = [path for path in state if f".{_normalize_name(path)}".endswith(f".{classifier_name}")]
    paths = [path for path in paths if _is_under_key(path, options.weights_key)] or paths
    return len(state[min(paths, key=len)]) if paths else None


def _create_mismatch_error(reason: str, code: str, tensor_name: str) -> InvalidInput:
    """Return the error for a checkpoint that does not fit the model. `tensor_name` is an example of the mismatch."""
    return InvalidInput(
        f"The checkpoint does not match the model: {reason}.",
        code=code,
        parameter="--weights",
        value=tensor_name,
        hint="Check that the weights are for this architecture.",
    )


def _select_candidate(model: torch.nn.Module, state: StateDict, weights_key: str | None) -> _Candidate:
    """Return the set of tensors in `state` that fits `model`, or the closest set if none does.

    Raise InvalidInput if `weights_key` selects none of those that fit, or several different ones remain.
    """
    parameters = dict(model.named_parameters()) or model.state_dict()
    candidates = _list_candidates(model, state)

    def count_matches(candidate: _Candidate) -> tuple[int, int]:
        """Return how many parameters match by name and shape, and how many by name."""
        names = parameters.keys() & candidate.paths.keys()
        return sum(_has_shape_of(state[candidate.paths[name]], parameters[name]) for name in names), len(names)

    matches = [candidate for candidate in candidates if count_matches(candidate)[0] == len(parameters)]
    if not matches:
        return max(candidates, key=count_matches)  # Loading it reports what does not fit.
    matches = [candidate for candidate in matches if candidate.model_prefix == matches[0].model_prefix]
    if weights_key is not None:
        keys = [candidate.key for candidate in matches]
        exact_matches = [candidate for candidate in matches if candidate.key == _join_with_dots(weights_key)]
        matches = exact_matches or [candidate for candidate in matches if _is_under_key(candidate.key, weights_key)]
        if not matches:
            raise InvalidInput(
                f"--weights-key {weights_key!r} matches no weights for this model.",
                code="unknown_weights_key",
                parameter="--weights-key",
                value=weights_key,
                hint=suggest_choices(weights_key, keys),
            )
    names = list(model.state_dict())
    distinct_matches: list[_Candidate] = []
    for candidate in matches:
        if not any(_have_equal_tensors(candidate, other, names, state) for other in distinct_matches):
            distinct_matches.append(candidate)
    if len(distinct_matches) > 1:
        alternatives = " or ".join(f"--weights-key {candidate.key}" for candidate in distinct_matches)
        raise InvalidInput(
            f"The checkpoint has {len(distinct_matches)} sets of weights that match the model.",
            code="ambiguous_weights",
            parameter="--weights-key",
            hint=f"Pass {alternatives}.",
        )
    return distinct_matches[0]


def _list_candidates(model: torch.nn.Module, state: StateDict) -> list[_Candidate]:
    """Return a candidate for each pair of prefixes under which some names agree, shortest model prefix first.

    The checkpoint's top level is a candidate even if no name agrees, so the list is never empty.
    """
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for path in sorted(state, key=len):  # Where two paths normalize alike, the one without a wrapper is kept.
        for offset in (0, *(separator.end() for separator in re.finditer(r"[./]", path))):
            groups[path[:offset]].setdefault(_normalize_name(path[offset:]), path)
    levels = zip(*(name.split(".")[:-1] for name, _ in model.named_parameters()), strict=False)
    shared_parts = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels)]
    model_names = list(model.state_dict())
    candidates = []
    for depth in range(len(shared_parts) + 1):
        model_prefix = "".join(f"{part}." for part in shared_parts[:depth])
        names = {
            _normalize_name(name.removeprefix(model_prefix)): name
            for name in model_names
            if name.startswith(model_prefix)
        }
        for file_prefix, group in groups.items():
            if not file_prefix or not names.keys().isdisjoint(group):
                paths = {names.get(suffix, model_prefix + suffix): path for suffix, path in group.items()}
                candidates.append(_Candidate(file_prefix, model_prefix, paths))
    return candidates


def _extends_model(name: str, model_prefix: str, model: torch.nn.Module) -> bool:
    """Return whether an unexpected tensor implies a larger architecture, rather than a loss, a metric or another head.

    It does if it is inside one of the model's layers, continues their numbering (`fc3` after `fc2`), or belongs to a
    batch normalization at their level.
    """
    if name.endswith(("num_batches_tracked", "total_ops", "total_params")):  # Counters of torch and of profilers.
        return False
    layer, _, remainder = name.removeprefix(model_prefix).partition(".")
    layers = {_normalize_name(key.removeprefix(model_prefix)).partition(".")[0] for key in model.state_dict()}
    stems = {re.sub(r"_?\d+", "", other) for other in layers}
    return re.sub(r"_?\d+", "", layer) in stems or remainder == "running_mean"


def _reject_unused_normalization(unused: StateDict, model_state: StateDict) -> None:
    """Raise InvalidInput if `unused` has normalization constants, such as a mean and a std, and the model has none."""
    if any(_NORMALIZATION_NAME.search(name) for name in model_state):
        return
    constants = [
        f"{path} = {','.join(f'{value:.6g}' for value in tensor.flatten().tolist())}"
        for path, tensor in unused.items()
        if _NORMALIZATION_NAME.search(path) and tensor.numel() in (1, 3)
    ]
    if len(constants) > 1:
        raise InvalidInput(
            f"The checkpoint has normalization constants that the model does not load ({'; '.join(constants[:2])}).",
            code="unused_normalization",
            parameter="--mean",
            hint="Pass them as --mean and --std, or pass --mean 0 if the model normalizes its own input.",
        )


def _have_equal_tensors(first: _Candidate, second: _Candidate, names: list[str], state: StateDict) -> bool:
    """Return whether two candidates have equal tensors in `state` for each of `names` that both provide."""
    return all(
        torch.equal(state[first.paths[name]], state[second.paths[name]])
        for name in names
        if name in first.paths and name in second.paths
    )


def _has_shape_of(tensor: torch.Tensor, expected: torch.Tensor) -> bool:
    """Return whether `tensor` can be loaded into `expected`.

    A lazy parameter takes any shape, and a scalar one element.
    """
    if torch.nn.parameter.is_lazy(expected):
        return True
    return tensor.shape == expected.shape or (expected.ndim == 0 and tensor.numel() == 1)


def _is_under_key(path: str, weights_key: str | None) -> bool:
    """Return whether the checkpoint `path` is `weights_key` or is nested in it. Every path is under None."""
    return weights_key is None or f"{_join_with_dots(path)}.".startswith(f"{_join_with_dots(weights_key)}.")


def _join_with_dots(path: str) -> str:
    """Return a checkpoint `path` with its container separators replaced by dots."""
    return path.replace(CONTAINER_SEPARATOR, ".")


def _normalize_name(name: str) -> str:
    """Return a tensor's `name` with dots as separators, and without the parts that wrapper modules insert."""
    return ".".join(part for part in _join_with_dots(name).split(".") if part not in _WRAPPER_ATTRIBUTES)
