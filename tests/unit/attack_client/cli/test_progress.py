"""The progress line."""

from attack_client.cli.progress import format_progress
from attack_client.engine.result import SampleResult, Status, StopReason
from attack_client.jobs.progress import Progress


def test_progress_has_counts_and_no_rate_over_the_images_that_finished_first():
    progress = Progress(image_count=10, remaining_budget=10**12)
    progress.add_result(SampleResult(0, Status.BROKEN, StopReason.EXAMPLE))
    assert format_progress(progress) == "1/10 images, 1 broken, 0 queries"
    for status, stop in [
        (Status.SURVIVED, StopReason.CAP),
        (Status.SURVIVED, StopReason.IS_TARGET),
        (Status.UNFINISHED, StopReason.REFUSED),
        (Status.UNFINISHED, StopReason.FLAT_SCORES),
        (Status.UNFINISHED, StopReason.BUDGET),
    ]:
        progress.add_result(SampleResult(1, status, stop))
    assert format_progress(progress) == "5/10 images, 1 broken, 1 survived, 2 inconclusive, 0 queries"
