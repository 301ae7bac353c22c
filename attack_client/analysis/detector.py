"""What a query detector cost the attacks that it rejected queries of."""

from collections.abc import Sequence

import numpy as np

from attack_client.analysis.columns import count_true
from attack_client.analysis.intervals import compute_median
from attack_client.analysis.run_results import RunResults
from attack_client.storage.summary_file import DetectorSummary


def summarize_detector(runs: Sequence[RunResults]) -> DetectorSummary | None:
    """Return the pooled query and rejection counts of `runs`, or None if the detector rejected no query.

    It also has the images that were broken or stopped, and the median queries and rejections of a broken image.
    """
    rejected_query_count = sum(int(run.rows.refused_queries.sum()) for run in runs)
    if not rejected_query_count:
        return None
    success_masks = [(run.rows, run.has_example_mask) for run in runs]
    queries = np.concatenate([rows.queries[mask] for rows, mask in success_masks])
    rejections = np.concatenate([rows.refused_queries[mask] for rows, mask in success_masks])
    return DetectorSummary(
        query_count=sum(int(run.rows.queries.sum() + run.rows.check_queries.sum()) for run in runs),
        rejected_query_count=rejected_query_count,
        success_count=len(queries),
        stopped_count=sum(count_true(run.rejected_mask) for run in runs),
        median_success_queries=compute_median(queries) if len(queries) else None,
        median_success_rejections=compute_median(rejections) if len(queries) else None,
    )
