"""Every ranking, with its paired tests."""

from collections.abc import Iterator, Sequence

from attack_client.analysis.columns import group_by
from attack_client.analysis.ranking import Ranking
from attack_client.analysis.result_grids import build_result_grids
from attack_client.analysis.result_set import ResultSet
from attack_client.report.blocks import Block, Paragraph, ParagraphStyle
from attack_client.report.ranking_table import build_ranking_table, find_flagged_models


def build_ranking_section(results: ResultSet) -> Iterator[Block]:
    """Yield a note that defines the terms, and then the rankings of each threat model and image count.

    These have a table by robust accuracy and, with minimum-norm runs, one by distance.
    """
    rankings = [ranking for grid in build_result_grids(results) for ranking in grid.rankings]
    if not rankings:
        return
    yield Paragraph(" ".join(_generate_definitions(rankings)), ParagraphStyle.NOTE)
    flagged_models = find_flagged_models(results)
    groups = group_by(rankings, lambda ranking: (ranking.threat, ranking.image_count, ranking.eps is None))
    for table_rankings in groups.values():
        yield build_ranking_table(table_rankings, flagged_models)


def _generate_definitions(rankings: Sequence[Ranking]) -> Iterator[str]:
    """Yield the sentences that define the terms and tests of the tables of `rankings`."""
    yield (
        "An image is robust if the model classifies it correctly and no attack within the access level found an "
        "adversarial example. Parentheses have exact 95% confidence intervals."
    )
    if any(ranking.threat.target for ranking in rankings):
        yield "A targeted attack succeeds only if the model predicts the target class."
    if any(ranking.eps is None for ranking in rankings):
        yield "In a median, a misclassified or inconclusive image counts as 0, and a failed attack as ∞."
    if any(len(ranking.ranked_entries) > 1 for ranking in rankings):
        yield (
            "A model's rank is 1 plus the number of models that are significantly better on the same images: by an "
            "exact McNemar test at an ε, and by a sign test on distances. Each row is compared with the first of its "
            "ranking: by the difference in percentage points, or by the images whose adversarial example is closer or "
            "farther. The p-values, but not the intervals, are adjusted for all pairs of the ranking (Holm, 5%)."
        )
