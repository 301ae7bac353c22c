"""Compares the attacks with known answers: exact distances on a linear model, certificates, and published models."""

import numpy as np
import pytest

from attack_client.attacks import ATTACKS
from tests.support import toys
from tests.support.attack_runs import ATTACK_NAMES, run_local_attack

NAMES_AND_NORMS = [(name, norm) for name in ATTACK_NAMES for norm in ATTACKS[name].norms]


@pytest.fixture(scope="module")
def cifar(test_data):
    """The first 400 test images of CIFAR-10, and their labels."""
    data = np.load(test_data / "cifar10/test.npz")
    return data["images"][:400].transpose(0, 3, 1, 2) / np.float32(255), data["labels"][:400]


# Labels do not lead to the one best value of 192, so test_sparse.py bounds `auto-label` under L1 more loosely.
@pytest.mark.parametrize(
    ("name", "norm"),
    [case for case in NAMES_AND_NORMS if ATTACKS[case[0]].finds_smallest and case != ("auto-label", "l1")],
)
@pytest.mark.default_cases("auto", "auto-score", "auto-label")
def test_a_minimum_norm_attack_reaches_the_exact_distance_of_a_linear_model(tmp_path, name, norm):
    images = toys.make_images(60)
    if norm == "l1":  # The optimal perturbation changes one pixel, which must stay inside [0,1].
        images = images[toys.compute_min_distances(images, "l1") < 0.24]
    images = images[:4]
    tolerance = 0.01 if ATTACKS[name].access == "gradient" else 0.1
    queries = 5000 if name in ("boundary", "evolutionary", "rays", "auto-label") else 20_000
    settings = {"sigma-zero": {"steps": 200}}.get(name, {})
    run = run_local_attack(
        tmp_path, name, images, norm=norm, queries=queries, settings=settings, use_short_settings=False
    )
    ratios = run.distance / toys.compute_min_distances(images, norm)
    assert (ratios >= 1 - 1e-4).all()
    assert ratios.max() <= 1 + tolerance


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", ["fgsm", "bim", "pgd", "apgd", "fmn", "auto"])
@pytest.mark.default_cases("auto")
def test_a_targeted_search_without_eps_finds_the_distance_to_the_other_class(tmp_path, name, norm):
    images = toys.make_images(4)
    run = run_local_attack(
        tmp_path, name, images, classes=2, norm=norm, target="random", use_short_settings=name == "apgd"
    )
    np.testing.assert_allclose(run.distance.astype(float), toys.compute_min_distances(images, norm, 2), rtol=0.02)


@pytest.mark.parametrize("name", ["cw", "ead", "fmn", "deepfool", "pgd", "square"])
@pytest.mark.default_cases("pgd", "fmn")
def test_every_example_has_the_margin_kappa(tmp_path, name):
    settings = {"kappa": 3} | ({"steps": 50, "rounds": 6} if name in ("cw", "ead") else {})
    run = run_local_attack(
        tmp_path, name, toys.make_images(3), settings=settings, queries=2000, use_short_settings=False
    )
    logits = toys.compute_logits(run.examples)
    margins = logits.max(axis=1) - logits[np.arange(3), run.label]
    assert ((margins >= 3 - 1e-4) & (margins < 3.3)).all()


@pytest.mark.parametrize("defense", ["aaa", "aaa:curve=linear", "noise"])
@pytest.mark.default_cases("aaa")
def test_auto_score_breaks_defenses_that_stop_square(shared_server, add_reference_model, run_attack, cifar, defense):
    source = f"zoo:{add_reference_model('resnet20_natural')}"
    model = shared_server.add_model(f"r20-{defense.replace(':curve=', '-')}", source, defense)

    def count_survivors(name):
        run = run_attack(name, *cifar, model=model, limit=10, eps=8 / 255, queries=300)
        return (run.status == "survived").sum()

    assert count_survivors("auto-score") <= 1
    assert count_survivors("square") >= 4


@pytest.mark.extended
def test_l1_square_leaves_no_more_images_than_autoattacks_on_half_the_queries(
    add_reference_model, run_attack, test_data
):
    """With 1,000 queries and tuned, pyautoattack's Square leaves 64 of these images (`make bench ONLY=sparse`)."""
    data, model = np.load(test_data / "cifar10/test.npz"), add_reference_model("cnn_a_pgd_linf2")
    images, labels = data["images"][1000:1200].transpose(0, 3, 1, 2) / np.float32(255), data["labels"][1000:1200]
    run = run_attack("square", images, labels, model=model, norm="l1", eps=16, queries=500)
    assert (run.status == "survived").sum() <= 64


def test_auto_breaks_the_ten_images_that_pgd_misses(add_reference_model, run_attack, cifar):
    indices = [0, 10, 46, 53, 77, 117, 151, 160, 169, 198]
    images, labels, model = cifar[0][indices], cifar[1][indices], add_reference_model("cnn_a_pgd_linf2")
    assert not run_attack("pgd", images, labels, model=model, eps=2 / 255).success.any()
    assert run_attack("auto", images, labels, model=model, eps=2 / 255).success.all()


@pytest.mark.parametrize(("name", "norm"), [case for case in NAMES_AND_NORMS if case[1] in ("linf", "l2")])
@pytest.mark.default_cases("auto", "auto-score", "auto-label")
def test_no_attack_breaks_a_certified_image(add_reference_model, run_attack, cifar, test_data, name, norm):
    model = {"linf": "convex_small_linf2", "l2": "convex_small_l2_36"}[norm]
    certificate = np.load(test_data / f"models/certificates/{model}.npz")
    indices = np.flatnonzero(certificate["certified"][:400])[:6]
    options = {"norm": norm, "eps": float(certificate["radius"]), "queries": 80}
    if ATTACKS[name].surrogates == "required":
        options["surrogates"] = [add_reference_model("cnn_a_pgd_linf2")]
    run = run_attack(name, cifar[0][indices], cifar[1][indices], model=add_reference_model(model), **options)
    assert set(run.status) == {"survived"}
