"""Detects a model whose clean predictions show that it does not match the data."""

from collections.abc import Sequence
from math import sqrt
from typing import TYPE_CHECKING, NamedTuple

from zoogate.errors import InvalidInput

if TYPE_CHECKING:
    from attack_client.jobs.base import Job
    from attack_client.storage.directories import RunDirectory

MIN_IMAGES_FOR_CHANCE_CHECK = 50
_MIN_IMAGES_FOR_CONSTANT_CHECK = 10
_PREPROCESSING_HINT = (
    "Unless it is barely trained, the likely cause is its preprocessing: add it again with the right --mean and --std, "
    "--pixel-max 255 or --bgr; for an external model, give mean, std or pixel_max after the `?` of its endpoint."
)
CHANCE_LEVEL_HINT = (
    f"{_PREPROCESSING_HINT} "
    "Otherwise the labels are numbered differently from its classes (from 1, or with a --background class). "
    "On adversarial examples, such as those of `attack-client export`, this accuracy is expected."
)
_OVERRIDE_HINT = "To attack it anyway, use --allow-chance."


class CleanPrediction(NamedTuple):
    is_correct: bool
    predicted_class: int | None


def is_at_chance(correct_count: int, image_count: int, class_count: int) -> bool:
    """Return whether `correct_count` is at most two standard deviations above that of uniform guessing.

    It is False if every image is correct, however few there are.
    """
    probability = 1 / class_count
    threshold = image_count * probability + 2 * sqrt(image_count * probability * (1 - probability))
    return correct_count <= threshold and correct_count < image_count


def check_clean_predictions(job: Job, predictions: Sequence[CleanPrediction]) -> None:
    """Raise InvalidInput if the victim is at chance level or, on unlabelled images, predicts a single class.

    Such a model would otherwise appear robust. Fewer than 50 labelled or 10 unlabelled `predictions` always pass.
    """
    victim, image_count = job.models[0], len(predictions)
    if job.data.labels is None:
        predicted_classes = {prediction.predicted_class for prediction in predictions}
        if image_count >= _MIN_IMAGES_FOR_CONSTANT_CHECK and len(predicted_classes) == 1:
            raise InvalidInput(
                f"{victim.name!r} predicts class {predicted_classes.pop()} for all {image_count:,} unlabelled images.",
                code="constant_predictions",
                parameter="--model",
                value=victim.name,
                hint=f"{_PREPROCESSING_HINT} If the images are all of one class, give them labels. {_OVERRIDE_HINT}",
            )
        return
    correct_count = sum(prediction.is_correct for prediction in predictions)
    class_count = victim.metadata.card.classes
    if image_count >= MIN_IMAGES_FOR_CHANCE_CHECK and is_at_chance(correct_count, image_count, class_count):
        raise InvalidInput(
            f"{victim.name!r} classifies {correct_count:,} of {image_count:,} clean images correctly, "
            "which is no better than chance.",
            code="accuracy_at_chance",
            parameter="--model",
            value=victim.name,
            hint=f"{CHANCE_LEVEL_HINT} {_OVERRIDE_HINT}",
        )


def check_clean_run(job: Job, directory: RunDirectory) -> None:
    """Raise InvalidInput if the clean predictions in `directory` are at chance level or, unlabelled, constant."""
    rows = directory.read_final_rows()
    check_clean_predictions(job, [CleanPrediction(row.clean_correct, row.clean_prediction) for row in rows])
