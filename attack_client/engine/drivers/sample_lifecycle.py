"""The coroutines that begin and end a sample in both drivers. They turn a spent budget into the sample's result."""

from attack_client.engine.contract import Step
from attack_client.engine.result import StopReason
from attack_client.engine.sample_queue import SampleSource
from attack_client.engine.sample_state import SampleState
from zoogate.errors import BudgetSpent


def run_clean_check(sample: SampleState, source: SampleSource) -> Step[bool]:
    """Classify the clean image, and return whether to attack it. If not, its result has been recorded."""
    try:
        stop = yield from sample.check_clean_image()
    except BudgetSpent:
        record_result(sample, source, StopReason.BUDGET)
        return False
    source.record_clean_check(stop != StopReason.MISCLASSIFIED, sample.clean_prediction)
    if stop is None:
        return True
    yield from finish_sample(sample, source, stop)
    return False


def finish_sample(sample: SampleState, source: SampleSource, stop: str | Step[str]) -> Step[BudgetSpent | None]:
    """Run the final checks and record the result. Return the error if the server rejected a query for its cost.

    `stop` is the stop reason, or a coroutine to run first, which returns it. Without that error, return None.
    """
    try:
        if not isinstance(stop, str):
            stop = yield from stop
        yield from sample.run_final_checks()
    except BudgetSpent as error:
        record_result(sample, source, StopReason.BUDGET)
        return error
    record_result(sample, source, stop)
    return None


def record_result(sample: SampleState, source: SampleSource, stop: str) -> None:
    """Build the result of `sample` with the stop reason `stop`, and pass it with its example to `source`."""
    source.record_result(sample.build_result(stop), sample.example)
