"""The counters of a running job."""

from dataclasses import dataclass

from attack_client.engine.result import SampleResult, Status, StopReason, is_final


@dataclass
class Progress:
    """The counts of one job. The job updates them, and a progress display may read them from another thread."""

    image_count: int = 0
    finished_count: int = 0
    broken_count: int = 0
    survived_count: int = 0
    inconclusive_count: int = 0  # Includes the images on which a detector stopped the attack.
    query_count: int = 0
    remaining_budget: int = 0

    def add_result(self, result: SampleResult) -> None:
        """Count `result` as finished, unless a resumed run would repeat it, and as broken, survived or inconclusive.

        An image that is misclassified, measured, or whose label is its target counts only as finished.
        """
        if not is_final(result.status, result.stop):
            return
        self.finished_count += 1
        self.broken_count += result.status == Status.BROKEN
        self.survived_count += result.status == Status.SURVIVED and result.stop != StopReason.IS_TARGET
        self.inconclusive_count += result.status == Status.UNFINISHED
