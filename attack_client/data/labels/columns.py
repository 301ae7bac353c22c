"""The names by which a table column or an array is recognized as the files, images, labels or targets."""

from collections.abc import Mapping

from zoogate.errors import InvalidInput

MISSING_TARGET_VALUES = ("", "-", "-1", "-1.0", "na", "n/a", "#n/a", "nan", "null")


class Role:
    """A meaning that a column or array can have, with the normalized names that denote it.

    Each of `alias_groups` is a space-separated list. `standard_name` has priority, then each group in order.
    """

    def __init__(self, standard_name: str, *alias_groups: str) -> None:
        self._standard_name = standard_name
        self._name_groups = [{standard_name}, *(set(group.split()) for group in alias_groups)]

    def matches_name(self, name: str) -> bool:
        """Return whether the normalized `name` is the standard name of this role, or an alias."""
        return any(name in group for group in self._name_groups)

    def select_key[Key](self, names: Mapping[Key, str], location: str) -> Key | None:
        """Return the key whose normalized name in `names` denotes this role with the highest priority, or None.

        Raise InvalidInput on a tie. `location` begins its message, as in "data.npz: the arrays".
        """
        for group in self._name_groups:
            keys = [key for key, name in names.items() if name in group]
            if len(keys) > 1:
                raise InvalidInput(
                    f"{location} {' and '.join(repr(names[key]) for key in keys)} "
                    f"may each be the {self._standard_name}.",
                    code="ambiguous_names",
                    hint=f"Name exactly one of them {self._standard_name!r}.",
                )
            if keys:
                return keys[0]
        return None


FILE_COLUMN = Role(
    "file",
    "files filename filenames fname filepath path imagepath imagefile imagefilename imgpath",
    "image images img imagename imgname picture photo",
    "imageid imgid fileid",
)
LABEL_COLUMN = Role(
    "label",
    "labels truelabel trueclass groundtruth gt y ytrue labelid labelindex classid classindex classidx",
    "class category categoryid synset wnid",
    "classname labelname categoryname",
)
TARGET = Role("target", "targets targetclass targetclasses targetlabel targetlabels targetid attacktarget ytarget")
IMAGES_ARRAY = Role("images", "image imgs img x xs data inputs input pixels examples", "arr0")
LABELS_ARRAY = Role(
    "labels",
    "label y ys truelabels truelabel",
    "arr1",
    "ytrue gt groundtruth gtlabels lbl lbls trueclass class classid classids classidx classindex classlabels labelids "
    "category categoryid",
)
CLASS_NAMES_ARRAY = Role("classes", "classnames labelnames")
# The fields of a Hugging Face dataset. A transform adds `pixel_values`, and may leave the original `image`.
IMAGE_FIELD = Role("pixelvalues", "image images img imgs", "x input inputs data pixels picture photo jpg jpeg png webp")
LABEL_FIELD = Role(
    "label", "labels", "finelabel finelabels", "y cls class classid classlabel labelid category categoryid", "target"
)


def reject_ambiguous_target(name: str, location: str) -> None:
    """Raise InvalidInput if the normalized `name` is "target" or "targets". Call it only for data without labels.

    scikit-learn, torchvision and Kaggle use that name for the label, so it may not mean an attack's target.
    """
    if name in ("target", "targets"):
        raise InvalidInput(
            f"{location} may contain the true classes or the attack targets, because the data has no labels.",
            code="ambiguous_target",
            value=name,
            hint="Rename it to 'label' or 'target_class'.",
        )
