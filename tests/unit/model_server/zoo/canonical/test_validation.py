"""A graph that differs from its source is never accepted."""

from itertools import count, repeat

import pytest

from model_server.zoo.canonical import SourceMetadata, canonicalize_model
from model_server.zoo.canonical.conversion import ReferenceModel
from model_server.zoo.import_options import ImportOptions
from zoogate.errors import InvalidInput


def canonicalize_against_scaled_reference(linear, scales):
    """Each call of the reference multiplies its logits by the next of `scales`."""
    reference = ReferenceModel(lambda feed: {"y": feed.reshape(1, -1) @ linear.make_weights() * next(scales)}, "y")
    model = linear.build_graph("SCORE y = Identity(z)")
    return canonicalize_model(model, ImportOptions(), SourceMetadata(reference=reference))


def test_an_export_that_equals_its_source_is_accepted(linear):
    linear.assert_logits(canonicalize_against_scaled_reference(linear, repeat(1)))


@pytest.mark.parametrize(
    ("scales", "code"), [(repeat(1.01), "equivalence_check_failed"), (count(1), "stochastic_model")]
)
def test_a_source_that_differs_from_the_export_or_from_itself_is_rejected(linear, scales, code):
    with pytest.raises(InvalidInput) as raised:
        canonicalize_against_scaled_reference(linear, scales)
    assert raised.value.code == code


def test_a_constant_model_is_still_a_classifier(linear):
    canonical = linear.import_graph(linear.build_graph("SCORE y = Identity(z)", W=linear.make_weights() * 0))
    assert canonical.batchable
    assert not linear.run_canonical(canonical).any()
