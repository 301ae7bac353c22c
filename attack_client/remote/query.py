"""One caller's images for one model, and the output that the executor collects for them."""

import numpy as np

from attack_client.remote.arrays import AnyArray, concatenate_arrays
from attack_client.remote.backends.protocol import NO_INPUTS, ModelBackend, ModelOutput, QuerySpec, RowInputs
from zoogate.arrays import Bools
from zoogate.errors import BudgetSpent


class Query:
    """One caller's images for one model, and the output that the executor collects for them.

    The executor may merge it with others and, if it is `divisible`, split it over several requests. One that is not
    divisible is charged whole or not at all.
    """

    def __init__(
        self,
        backend: ModelBackend,
        spec: QuerySpec,
        images: AnyArray,
        sample_indices: list[int],
        inputs: RowInputs = NO_INPUTS,
        divisible: bool = True,
    ) -> None:
        """Describe a query of `images` to `backend`, whose rows belong to `sample_indices`. Nothing is sent.

        If `divisible`, the executor may split the rows between requests.
        """
        self.backend, self.spec, self.images, self.sample_indices = backend, spec, images, sample_indices
        self.inputs, self.divisible = inputs, divisible
        self.row_count = len(images)
        # The executor writes the rest.
        self.pending_row_count = self.row_count
        self.sent_row_count = self.submission_number = self.thread_id = 0
        self.completed_queries: list[Query] | None = None
        self.outputs: dict[int, ModelOutput] = {}  # By first row.
        self.budget_error: BudgetSpent | None = None

    @property
    def is_complete(self) -> bool:
        """Whether every row has been answered or rejected."""
        return not self.pending_row_count

    def get_charged_mask(self) -> Bools:
        """Return whether each row has been answered, and so charged. A budget error can leave only some answered."""
        mask = np.zeros(self.row_count, bool)
        for start, output in self.outputs.items():
            mask[start : start + len(output.predictions)] = True
        return mask

    def get_output(self) -> ModelOutput:
        """Return the output of a complete query, or raise `BudgetSpent` if the server rejected any row."""
        if self.budget_error:
            raise self.budget_error
        if len(self.outputs) == 1:
            return self.outputs[0]
        predictions, gradients = zip(*(self.outputs[start] for start in sorted(self.outputs)), strict=True)
        return ModelOutput(
            concatenate_arrays(predictions), None if gradients[0] is None else concatenate_arrays(gradients)
        )
