"""The conformance checks that need a server. `run_attack` compares each run's query counts with the ledger."""

import numpy as np
import pytest

from attack_client.attacks import ATTACKS
from tests.support import toys
from tests.support.attack_runs import ATTACK_NAMES, get_large_radius


@pytest.fixture(scope="module")
def large_logits_model(shared_server):
    """The model "saturated" without its final softmax."""
    return shared_server.add_model("large-logits", toys.build_model("SCORE(x) y = Mul(z, gain)", gain=50))


@pytest.mark.parametrize("name", ATTACK_NAMES)
@pytest.mark.default_cases("pgd", "auto-score")
def test_a_saturated_final_softmax_changes_no_example(run_attack, large_logits_model, name):
    """The model is its own surrogate where one is required, under its other name."""
    images = toys.make_images(2)
    eps = 4 * toys.compute_min_distances(images, ATTACKS[name].norms[0]).max()
    if ATTACKS[name].access == "label":  # They never see the scores, so a short search suffices.
        eps = get_large_radius(name)
    options = {"eps": eps, "queries": 3000, "settings": {"constant": 1} if name == "ead" else {}}
    runs = []
    for model, surrogate in (("saturated", large_logits_model), (large_logits_model, "saturated")):
        surrogates = [surrogate] if ATTACKS[name].surrogates == "required" else []
        runs.append(run_attack(name, images, model=model, surrogates=surrogates, **options))
    assert runs[0].success.all()
    assert runs[0].queries.tolist() == runs[1].queries.tolist()
    np.testing.assert_allclose(runs[0].examples, runs[1].examples, atol=1e-5)


@pytest.mark.parametrize("name", ["auto", "fgsm", "auto-score", "auto-label"])
def test_a_served_stochastic_model_is_broken_and_reconciles(run_attack, name):
    options = {"draws": 4} if ATTACKS[name].access == "gradient" else {}
    run = run_attack(name, toys.make_images(2), model="noisy", eps=0.2, queries=600, **options)
    assert run.success.all()
    assert (run.check_queries >= 2 * 20).all()


def test_surrogates_may_be_several_stochastic_and_of_another_size(shared_server, surrogate_model, run_attack):
    """The large surrogate halves its input and applies the victim's weights, so resizing must preserve its gradient."""
    body = "changed = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)\n SCORE(changed) y = Identity(z)"
    large_model = toys.build_model(body)
    for axis in large_model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_value = 16
    surrogates = [
        shared_server.add_model("large", large_model),
        shared_server.add_model("noisy-surrogate", f"zoo:{surrogate_model}", "noise"),
    ]
    images = toys.make_images(4)
    eps = 1.5 * toys.compute_min_distances(images, "linf").max()
    assert run_attack("bim", images, surrogates=surrogates[:1], eps=eps).success.all()
    assert (run_attack("bim", images, surrogates=surrogates, eps=eps, draws=3).surrogate_queries == 20 * (1 + 3)).all()
    assert run_attack("guided", images, surrogates=surrogates, eps=eps).queries.max() < 12
