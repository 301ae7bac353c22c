"""Maps the data's labels (class names, indices or synset ids) to the model's class indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from attack_client.data.imagenet import IMAGENET_CLASS_COUNT, load_imagenet_names, load_lemmas, load_synsets
from zoogate.errors import InvalidInput, suggest_choices
from zoogate.model_card import ModelCard

_NUMBER = re.compile(r"[+-]?\d{1,18}([.,]\d*)?(e[+-]?\d{1,2})?", re.IGNORECASE)
_MULTIPLE_OF_THOUSAND = re.compile(r"([1-9][0-9]{0,2})[.,]000")
_SYNSET_ID = re.compile(r"n[0-9]{8}(?![0-9])")
_MIN_IMAGENET_NAME_AGREEMENT = 0.9  # Libraries spell a few of ImageNet's class names differently.


def normalize_name(name: str) -> str:
    """Return `name` case-folded and in Unicode form NFC, without whitespace, `_`, `-`, commas and apostrophes."""
    return re.sub(r"[\s_,'\u2019-]", "", unicodedata.normalize("NFC", name).casefold())


def parse_integer(text: str) -> int | None:
    """Return the integer that `text` denotes ("3", "3.0", "3,0", "3e0"), or None if it denotes none."""
    if not _NUMBER.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return int(value) if value.is_integer() else None


class ClassMapper:
    """Maps the labels of one data source to a model's class indices.

    If the model has no class names, mapping may set `names`. Every assumption is appended to `notes`.
    A `location` parameter says where a label is in the data, for error messages.
    """

    def __init__(self, card: ModelCard) -> None:
        """Take the class count and the class names from `card`."""
        self.class_count = card.classes
        self.names = card.class_names
        self.notes: list[str] = []

    def map_directory_names(self, locations: Mapping[str, str]) -> dict[str, int]:
        """Return the class index of each directory name in `locations`, as `map_labels` does.

        If the model has no class names and there is one directory for each class, the sorted names become its classes.
        """
        has_non_numeric_name = any(parse_integer(name) is None for name in locations)
        may_name_classes = has_non_numeric_name and not self.names and len(locations) == self.class_count
        if may_name_classes and not self._try_set_imagenet_names(locations):
            self.names = tuple(sorted(locations))
            self.notes.append(f"class indices follow the sorted names of the {self.class_count} directories")
        return self.map_labels(locations)

    def map_labels(self, locations: Mapping[str, str], numbers_are_indices: bool = False) -> dict[str, int]:
        """Return the class index of each key of `locations`, which maps a label to its first location.

        A number is an index, unless every label is exactly one of `names` and `numbers_are_indices` is false. A model
        without names may adopt ImageNet's. An unknown label raises InvalidInput.
        """
        if not self.names:
            self._try_set_imagenet_names(locations)
        # A model that was trained on directories 1, 10, 2... has class names that look like other classes' indices.
        by_name = not numbers_are_indices and set(locations) <= set(self.names)
        indices = {label: self.map_label(label, location, by_name) for label, location in locations.items()}
        if by_name and any(parse_integer(label) not in (None, index) for label, index in indices.items()):
            self.notes.append("numeric labels are read as the model's class names, not as class indices")
        return indices

    def map_indices(self, data_names: Sequence[str], used_indices: Collection[int], location: str) -> dict[int, int]:
        """Return the model's class index for each of `used_indices`, which refer to the data's list `data_names`.

        They stay unchanged if the model has no names, in which case it may adopt `data_names`, or if the two lists
        agree in length and order. Otherwise they are matched by name. One without a class raises InvalidInput.
        """
        for index in used_indices:
            _check_class_index(index, len(data_names), location, "the data")
        if not self.names and not self._try_set_imagenet_names(data_names):
            if len(data_names) == self.class_count:
                self.names = tuple(data_names)
            else:
                self.notes.append(
                    f"the data has {len(data_names)} classes and the model has {self.class_count}; "
                    "class indices are used unchanged"
                )
            return {index: self.map_label(str(index), location) for index in used_indices}
        identity = {index: index for index in used_indices}
        if tuple(data_names) == self.names:
            return identity
        matches = [self._find_classes(name) for name in data_names]
        has_same_order = all(index in classes for index, classes in enumerate(matches) if classes)
        if len(data_names) == self.class_count and has_same_order:
            unknown_count = matches.count(set())
            if unknown_count:
                self.notes.append(
                    f"the model lacks {unknown_count} of the data's class names; class indices are used unchanged"
                )
            return identity
        self.notes.append("the data's classes are mapped to the model's by name")
        return {index: self.map_label(data_names[index], location, by_name=True) for index in used_indices}

    def map_label(self, label: str, location: str, by_name: bool = False) -> int:
        """Return the class index of `label`, an index or a class name. With `by_name`, a number is read as a name.

        Raise InvalidInput, naming `location`, if `label` is unknown, out of range or ambiguous.
        """
        index = None if by_name else parse_integer(label)
        if index is None:
            return self._map_name(label, location)
        if _MULTIPLE_OF_THOUSAND.fullmatch(label) and index * 1000 < self.class_count:
            raise InvalidInput(
                f"{location}: the label {label!r} may be {index} or {index * 1000}.",
                code="ambiguous_class",
                value=label,
                hint="Write it with digits only.",
            )
        _check_class_index(index, self.class_count, location, "the model")
        return index

    def _map_name(self, name: str, location: str) -> int:
        """Return the index of the class called `name`. Raise InvalidInput unless exactly one class matches."""
        if not self.names:
            raise InvalidInput(
                f"{location}: the label {name!r} is not a class index, and the model has no class names.",
                code="class_names_unavailable",
                value=name,
                hint=f"Use class indices from 0 to {self.class_count - 1}, or pass --class-names for the model.",
            )
        indices = sorted(self._find_classes(name))
        if len(indices) > 1 and not self._is_imagenet:
            indices = [index for index in indices if self.names[index] == name] or indices
        if len(indices) > 1:
            candidates = " or ".join(f"{index} ({self.names[index]})" for index in indices)
            raise InvalidInput(
                f"{location}: the label {name!r} may be class {candidates}.",
                code="ambiguous_class",
                value=name,
                hint="Use the class index.",
            )
        if not indices:
            synonyms = {synonym.strip() for class_name in self.names for synonym in class_name.split(",")}
            raise InvalidInput(
                f"{location}: the label {name!r} is not a class of the model.",
                code="unknown_class",
                value=name,
                hint=suggest_choices(name, synonyms),
            )
        return indices[0]

    def _try_set_imagenet_names(self, labels: Collection[str]) -> bool:
        """Set `names` to ImageNet's if the model has 1,000 classes and most non-numeric `labels` are ImageNet's.

        Return whether it did, and if so add a note.
        """
        names = [normalize_name(label) for label in labels if parse_integer(label) is None]
        if self.class_count != IMAGENET_CLASS_COUNT or not names:
            return False
        known_names = set(load_synsets()).union(*map(_list_spellings, load_imagenet_names()))
        known_count = sum(name in known_names or (name[1:9].isdigit() and name[:9] in known_names) for name in names)
        if known_count <= len(names) / 2:
            return False
        self.names = load_imagenet_names()
        self.notes.append("the model has 1000 unnamed classes, which are assumed to be ImageNet's in standard order")
        return True

    def _find_classes(self, name: str) -> set[int]:
        """Return the indices of the classes that `name` or its leading synset id matches."""
        spelling = normalize_name(name)
        if spelling in self._indices_by_spelling:
            return self._indices_by_spelling[spelling]
        synset = _SYNSET_ID.match(name.lower())
        if synset is None:
            return set()
        spellings = {synset[0]}
        if not self._is_imagenet:  # Then a synset matches the class that has one of its lemmas as a name.
            spellings |= _list_spellings(load_lemmas().get(synset[0], ""))
        return {index for spelling in spellings for index in self._indices_by_spelling.get(spelling, ())}

    @cached_property
    def _indices_by_spelling(self) -> dict[str, set[int]]:
        """The indices of the classes that each normalized name, synonym or synset id denotes."""
        name_lists = [self.names]
        if self._is_imagenet:
            name_lists += [load_imagenet_names(), load_synsets()]
        indices = defaultdict(set)
        for names in name_lists:
            for index, name in enumerate(names):
                for spelling in _list_spellings(name):
                    indices[spelling].add(index)
        return dict(indices)

    @cached_property
    def _is_imagenet(self) -> bool:
        """Whether the model's classes are those of ImageNet-1k in standard order."""
        if self.class_count != IMAGENET_CLASS_COUNT:
            return False
        match_count = sum(
            not _list_spellings(name).isdisjoint({synset, *_list_spellings(imagenet_name)})
            for name, imagenet_name, synset in zip(self.names, load_imagenet_names(), load_synsets(), strict=True)
        )
        return match_count >= _MIN_IMAGENET_NAME_AGREEMENT * self.class_count


def _list_spellings(name: str) -> set[str]:
    """Return the normalized forms of a name such as "tench, Tinca tinca": the whole name, and each synonym."""
    return {normalize_name(part) for part in (name, *name.split(","))} - {""}


def _check_class_index(index: int, class_count: int, location: str, class_source: str) -> None:
    """Raise InvalidInput unless `index` is below `class_count`. `class_source` is "the model" or "the data"."""
    if 0 <= index < class_count:
        return
    if index == class_count:
        hint = "If the labels are 1-based, subtract 1 from each. Otherwise the data is for another model."
    else:
        hint = "Correct the label, or check that the data is for this model."
    raise InvalidInput(
        f"{location}: class {index} is out of range; {class_source} has classes 0 to {class_count - 1}.",
        code="class_out_of_range",
        value=index,
        hint=hint,
    )
