"""The wrong classes that an untargeted attack aims at, one by one."""

from dataclasses import dataclass

from torch import Tensor

from attack_client.attacks.gradient.apgd import ObjectiveFunction
from attack_client.engine.gradient_contract import GradientTask

MAX_CANDIDATE_CLASSES = 9


@dataclass(frozen=True)
class CandidateClasses:
    """A class's logit difference is its logit minus that of the label."""

    classes: Tensor  # N×M, by falling clean logit.
    weights: Tensor  # N×M×classes: the weights of the logits in each difference.
    clean_differences: Tensor  # N×M.

    @staticmethod
    def from_task(task: GradientTask) -> CandidateClasses:
        """Select each image's `MAX_CANDIDATE_CLASSES` wrong classes with the highest clean logits."""
        classes, logits = task.get_candidate_classes(MAX_CANDIDATE_CLASSES), task.clean_logits
        clean_differences = logits.gather(1, classes) - logits.gather(1, task.labels[:, None])
        return CandidateClasses(classes, task.get_logit_difference_weights(classes), clean_differences)

    def create_objective(self, stage_task: GradientTask, rows: Tensor, columns: Tensor) -> ObjectiveFunction:
        """Return a function that queries `stage_task` at points, and returns their logit differences and gradients.

        Row i of the stage is for the image `rows[i]` and its candidate class `classes[rows[i], columns[i]]`.
        """
        weights = self.weights[rows, columns]
        cotangents, is_weighted = weights[:, None], weights != 0

        def query_difference(points: Tensor) -> tuple[Tensor, Tensor]:
            """Query `points`, and return each row's logit difference and its gradient."""
            logits, gradients = stage_task.oracle.query_jacobian(points, cotangents)
            return logits.where(is_weighted, 0).mul(weights).sum(dim=1), gradients[:, 0]

        return query_difference


def compute_inner_products(first: Tensor, second: Tensor) -> Tensor:
    """Return N×1×1×1: the inner product of each pair of images."""
    return (first * second).sum(dim=(1, 2, 3), keepdim=True)
