"""Describes how a dataset, a data loader or another iterable is read."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain
from typing import Any

from attack_client.data.classes import normalize_name
from attack_client.data.labels.columns import LABEL_FIELD
from zoogate.errors import InvalidInput

_WORKER_OPTIONS = ("num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout")


@dataclass(frozen=True)
class ItemSource:
    """A sequence of items, each of which is a sample or a batch."""

    items: Iterable[Any]  # It is iterated at most once.
    fetch_item: Callable[[int], Any] | None = None  # Reads an item again by its index; None for a stream.
    has_batches: bool = False
    class_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    declared_labels: Sequence[int] | None = None  # Each item's label, if that is known without reading the item.


def create_item_source(data: Any, has_limit: bool) -> ItemSource:
    """Return an `ItemSource` for `data`: a data loader, a map-style dataset or another iterable.

    With `has_limit`, only some samples will be evaluated, so `declared_labels` is set where labels can be read without
    the images. Raise InvalidInput for any other type.
    """
    if _is_torch_instance(data, "DataLoader"):
        return replace(_create_loader_source(data, has_limit), class_names=_find_class_names(data.dataset))
    if _is_map_style(data):
        return ItemSource(
            items=(data[index] for index in range(len(data))),
            fetch_item=data.__getitem__,
            class_names=_find_class_names(data),
            declared_labels=_find_declared_labels(data) if has_limit else None,
        )
    if isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping):
        return ItemSource(data, class_names=_find_class_names(data))
    hint = "Pass a tensor or an array of images, a Dataset, a DataLoader, or an iterable of samples."
    if isinstance(data, Mapping):
        hint = f"Pass one of its values, whose keys are {list(data)[:10]}."
    raise InvalidInput(
        f"images has the unsupported type {type(data).__name__}.",
        code="unsupported_data_type",
        parameter="images",
        value=type(data).__name__,
        hint=hint,
    )


def _is_torch_instance(value: object, *class_names: str) -> bool:
    """Return whether `value` is an instance of a class of torch.utils.data, without importing that."""
    module = sys.modules.get("torch.utils.data")
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in class_names))


def _is_map_style(data: object) -> bool:
    """Return whether `data` is a map-style dataset: one with a length, whose samples are read by index."""
    if isinstance(data, str | bytes | Mapping) or _is_torch_instance(data, "IterableDataset"):
        return False
    return hasattr(data, "__getitem__") and hasattr(data, "__len__")


def _create_loader_source(loader: Any, has_limit: bool) -> ItemSource:
    """Return a source of the batches of `loader`, from its workers and collate function, without its shuffling.

    An iterable dataset or a custom `__iter__` is read as it is, as a stream. With `has_limit`, a dataset that declares
    its labels is read directly, one sample an item, if the collate function is the default.
    """
    torch_data = sys.modules["torch.utils.data"]
    has_batches = loader.batch_sampler is not None
    has_custom_iteration = type(loader).__iter__ is not torch_data.DataLoader.__iter__
    if has_custom_iteration or not _is_map_style(loader.dataset):
        return ItemSource(loader, has_batches=has_batches)

    index_batches, notes = _list_index_batches(loader)

    def create_loader(batches: list[Any], **options: Any) -> Any:
        """Return a DataLoader like `loader` that yields exactly `batches`, which are dataset indices."""
        sampling = {"batch_sampler": batches} if has_batches else {"sampler": batches, "batch_size": None}
        return torch_data.DataLoader(loader.dataset, collate_fn=loader.collate_fn, **sampling, **options)

    worker_options = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
    source = ItemSource(
        items=create_loader(index_batches, **worker_options),
        fetch_item=lambda index: next(iter(create_loader([index_batches[index]]))),
        has_batches=has_batches,
        notes=notes,
    )
    dataset_labels = _find_declared_labels(loader.dataset) if has_limit else None
    if dataset_labels is None or loader.collate_fn is not torch_data.default_collate:
        return source
    # The default collate function changes no sample, so the dataset can be read directly.
    indices = list(chain.from_iterable(index_batches))
    subset_source = create_item_source(torch_data.Subset(loader.dataset, indices), has_limit)
    return replace(subset_source, notes=notes)


def _list_index_batches(loader: Any) -> tuple[list[Any], tuple[str, ...]]:
    """Return the dataset indices of each item of `loader`, sorted if it shuffles them, and a note if it does."""
    item_sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    is_plain = type(loader.batch_sampler) is sys.modules["torch.utils.data"].BatchSampler
    sampler = item_sampler.sampler if is_plain else item_sampler
    draws = list(sampler)
    is_random = _is_torch_instance(sampler, "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")
    if not is_random and list(map(str, draws)) == list(map(str, sampler)):
        return list(item_sampler), ()
    notes = ("the DataLoader shuffles, so its samples are read in the order of its dataset",)
    if loader.batch_sampler is None:
        return sorted(draws), notes
    batch_size = loader.batch_sampler.batch_size if is_plain else max(map(len, draws))
    # drop_last does not apply, because it would drop other samples each time.
    indices = sorted(map(int, draws if is_plain else chain.from_iterable(draws)))
    return [list(batch) for batch in batched(indices, batch_size, strict=False)], notes


def _find_class_names(dataset: Any) -> tuple[str, ...]:
    """Return the class names that a Hugging Face or torchvision dataset declares for its integer labels."""
    if _is_torch_instance(dataset, "Subset"):
        return _find_class_names(dataset.dataset)
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        names = getattr(features.get(_select_label_feature(features)), "names", None)
    else:
        names = getattr(dataset, "classes", None) if getattr(dataset, "target_transform", None) is None else None
    is_name_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return tuple(names or ()) if is_name_list else ()


def _select_label_feature(features: Mapping[str, Any]) -> str | None:
    """Return the name of the label column among a Hugging Face dataset's `features`, or None."""
    return LABEL_FIELD.select_key({key: normalize_name(key) for key in features}, "images: the features")


def _find_declared_labels(dataset: Any) -> Sequence[int] | None:
    """Return the labels of an ImageFolder, a Hugging Face dataset or a subset of one, without decoding its images.

    Return None for any other dataset, and for one with a transform that could change its labels.
    """
    if _is_torch_instance(dataset, "Subset") and type(dataset).__module__.startswith("torch."):
        labels = _find_declared_labels(dataset.dataset)
        return None if labels is None else [labels[index] for index in dataset.indices]
    if type(dataset).__module__ == "datasets.arrow_dataset" and dataset.format["type"] != "custom":  # No transform.
        key = _select_label_feature({name: dataset.features[name] for name in dataset.format["columns"]})
        is_class_label = hasattr(dataset.features.get(key), "names")
        return list(dataset.with_format(None)[key][:]) if is_class_label else None
    module = sys.modules.get("torchvision.datasets")
    if module is None or getattr(type(dataset), "__getitem__", None) is not module.DatasetFolder.__getitem__:
        return None
    return [label for _, label in dataset.samples] if dataset.target_transform is None else None
