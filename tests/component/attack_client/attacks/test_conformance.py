"""What every registered attack must do. `run_attack` also checks the ball, the cap and the query counts each time."""

from io import BytesIO
from threading import Lock

import numpy as np
import pytest
import torch
from PIL import Image

from attack_client import BudgetSpent
from attack_client.attacks import ATTACKS
from attack_client.engine.norms import NORMS, TransformNorm
from attack_client.remote.backends.pytorch import TorchBackend
from tests.support import toys
from tests.support.attack_runs import LARGE_RADII, SHORT_SETTINGS, get_large_radius, run_local_attack
from tests.support.deployment import read_results
from tests.support.local_models import (
    NAN_MARKER,
    ConstantModule,
    LinearModule,
    NanWhenMarkedModule,
    NoisyModule,
    RoundingModule,
    UnreachableClassModule,
    attack_images,
    make_surrogate_weights,
    open_modules,
)


class NameWithSurrogate(str):
    """The name of a black-box attack whose surrogates are optional, for the test cases that give it one."""


MAX_QUERIES = 1500
ATTACK_NAMES = [*ATTACKS.list_names(), NameWithSurrogate("auto-label")]
NAMES_AND_NORMS = [
    (name, norm)
    for name in ATTACK_NAMES
    for norm in ATTACKS[name].norms
    if not (isinstance(name, NameWithSurrogate) and norm in ATTACKS[name].norms_without_surrogates)
]
# They query a finite set, so they have a largest --eps and no minimum-norm search.
TRANSFORM_ATTACKS = [name for name in ATTACK_NAMES if isinstance(NORMS[ATTACKS[name].norms[0]], TransformNorm)]
GRADIENT_ATTACKS = [name for name in ATTACK_NAMES if ATTACKS[name].access == "gradient"]
TRANSFER_ATTACKS = [name for name in GRADIENT_ATTACKS if ATTACKS[name].surrogates != "never"]
WHITE_BOX_ATTACKS = [name for name in GRADIENT_ATTACKS if ATTACKS[name].surrogates != "required"]
BLACK_BOX_ATTACKS = [name for name in ATTACK_NAMES if name not in GRADIENT_ATTACKS]
# These draw no random numbers. The queries of every other attack must depend on the seed.
DETERMINISTIC_ATTACKS = {"fgsm", "bim", "mim", "deepfool", "cw", "ead", "fmn", "rays", "sigma-zero", "spatial"}

pytestmark = pytest.mark.default_cases("auto", "pgd", "auto-score", "auto-label", "spatial")

every_attack = pytest.mark.parametrize("name", ATTACK_NAMES)
every_attack_and_norm = pytest.mark.parametrize(("name", "norm"), NAMES_AND_NORMS)
# For the properties that a driver provides, whatever the attack's mathematics.
every_driver_and_threat_model = pytest.mark.parametrize(
    "name", ["auto", "dim", "auto-label", "sigma-zero", "sparse-rs", "ead", "patch", "patch-score", *TRANSFORM_ATTACKS]
)


@pytest.fixture
def run_attack(tmp_path):
    def run_named_attack(name, *arguments, **options):
        if isinstance(name, NameWithSurrogate):
            options["surrogate"] = LinearModule(make_surrogate_weights(options.get("classes", 4)))
        if name == "corruptions":  # It rejects --queries: the number of its transforms is its cap.
            options.pop("queries", None)
        return run_local_attack(tmp_path, str(name), *arguments, **options)

    return run_named_attack


class RecordingModule(LinearModule):
    def __init__(self, queried_images, weights=None):
        super().__init__(weights)
        self.queried_images = queried_images

    def forward(self, images):
        self.queried_images.update(image.tobytes() for image in images.numpy(force=True))
        return super().forward(images)


class CorrectOnRepeatModule(LinearModule):
    """Answers an input that it has seen before with the logits of `image`, once it has been queried with `image`."""

    def __init__(self, image):
        super().__init__()
        self.image, self.seen_inputs = torch.from_numpy(image), set()

    def forward(self, images):
        logits = super().forward(images)
        if not (self.seen_inputs or torch.equal(images[0], self.image)):  # The backend's own probes.
            return logits
        inputs = [image.tobytes() for image in images.numpy(force=True)]
        is_repeat = torch.tensor([key in self.seen_inputs and not images.requires_grad for key in inputs])
        self.seen_inputs.update(inputs)
        return logits.where(~is_repeat[:, None], super().forward(self.image[None]))


def create_limited_backend(budget):
    """Return a backend class whose "victim" rejects a request that would exceed `budget`, as a gateway does."""

    class LimitedBackend(TorchBackend):
        budget_lock = Lock()  # The threads of a gradient attack must not both pass the check before either is counted.

        def start_batch(self, batch, blocking):
            cost = len(batch.sample_indices) * batch.spec.cost
            with self.budget_lock:
                if self.metadata.name == "victim" and self.query_count + cost > budget:
                    raise BudgetSpent("the budget is spent.")
                return super().start_batch(batch, blocking)

    return LimitedBackend


def predict_labels(images):
    return toys.compute_logits(images).argmax(axis=1)


def select_images_at_distance(distance, norm, count):
    """Return the `count` images of a large pool whose distance to the decision boundary is closest to `distance`."""
    images = toys.make_images(3000)
    return images[abs(toys.compute_min_distances(images, norm) - distance).argsort()[:count]]


def make_images_and_radius(count, norm, factor):
    """Return images, and `factor` times their smallest distance. For a discrete size, one that is too small."""
    if norm in TRANSFORM_ATTACKS:
        return toys.make_confident_images(4 * count)[-count:], 1
    if norm == "patch":
        return toys.make_patch_images(count, side=2), 1
    if norm == "l0":
        images = toys.make_confident_images(count)
        return images, int(toys.compute_min_distances(images, norm).min()) - 1
    images = toys.make_images(count)
    return images, factor * toys.compute_min_distances(images, norm).min()


def scale_large_radius(norm, factor):
    """Return `factor` times the large radius of `norm`. That of a set of transforms has a limit, and stays."""
    return LARGE_RADII[norm] * (1 if norm in TRANSFORM_ATTACKS else factor)


@pytest.mark.parametrize(
    ("norm", "names"),
    [
        ("l0", ["auto", "sigma-zero", "auto-score", "sparse-rs", "auto-label"]),
        ("l1", ["auto", "apgd", "auto-score", "square"]),
        ("patch", ["patch", "patch-score"]),
        ("spatial", ["spatial"]),
        ("corruptions", ["corruptions"]),
    ],
)
def test_the_documented_attacks_of_each_threat_model_are_among_the_cases(norm, names):
    assert {(name, norm) for name in names} <= set(NAMES_AND_NORMS)


@every_attack_and_norm
@pytest.mark.default_cases(*ATTACK_NAMES)
def test_examples_are_adversarial_for_images_with_pixels_at_0_and_1(run_attack, name, norm):
    images = toys.make_images(4, low=0, high=256)
    images[:, :, 0], images[:, :, 1] = 0, 1
    run = run_attack(name, images, norm=norm, eps=scale_large_radius(norm, 1.5), queries=2 * MAX_QUERIES)
    assert run.success.all()
    assert (predict_labels(run.examples) != predict_labels(images)).all()


@every_attack_and_norm
def test_an_image_survives_where_no_example_exists(run_attack, name, norm):
    images, eps = make_images_and_radius(3, norm, 0.98)
    settings = {"spatial": {"shift": 0}, "corruptions": {"kinds": "gaussian_noise,brightness"}}.get(name, {})
    run = run_attack(name, images, norm=norm, eps=eps, queries=110, settings=settings)
    assert set(run.status) == {"survived"}


@pytest.mark.parametrize(("name", "norm"), [case for case in NAMES_AND_NORMS if ATTACKS[case[0]].targeted])
def test_a_targeted_attack_succeeds_only_at_its_target(run_attack, name, norm):
    """The target is the least likely class, so the path to it crosses others."""
    images = toys.make_images(40)
    images = images[toys.compute_logits(images).argmin(axis=1) == 2][:3]
    dataset = np.concatenate([images, toys.make_images(20, seed=5)])
    eps = scale_large_radius(norm, 2)
    run = run_attack(name, dataset, limit=3, norm=norm, eps=eps, target=2, queries=3 * MAX_QUERIES)
    assert run.success.any()
    assert (predict_labels(run.examples[run.success]) == 2).all()


@pytest.mark.parametrize("name", [name for name in ATTACK_NAMES if name != "corruptions"])
@pytest.mark.parametrize("max_queries", [1, 40])
def test_the_query_cap_holds_within_an_iteration(run_attack, name, max_queries):
    assert run_attack(name, toys.make_images(2), queries=max_queries).queries.max() <= max_queries


def test_corruptions_queries_each_kind_and_severity_exactly_once(run_attack):
    run = run_attack("corruptions", toys.make_images(2), eps=3, settings={"kinds": "fog,snow"})
    assert run.queries.tolist() == [6, 6]


@every_driver_and_threat_model
def test_a_spent_budget_leaves_no_survivor_and_a_resumed_run_has_the_same_results(tmp_path, name):
    images, backends = toys.make_images(2), []
    options = {"eps": get_large_radius(name), "settings": SHORT_SETTINGS.get(name, {})}
    options |= {} if name == "corruptions" else {"queries": 200}
    if ATTACKS[name].surrogates == "required":
        options["surrogates"] = ["surrogate"]

    def run_with_budget(directory_name, budget):
        backend_class = create_limited_backend(budget)
        gateway = open_modules(backend_class, victim=LinearModule(), surrogate=LinearModule(make_surrogate_weights()))
        backends.append(gateway.model("victim").backend)
        return attack_images(gateway, name, images, tmp_path / directory_name, **options)

    expected_rows, expected_examples = run_with_budget("complete", 10**6)
    query_count = backends[0].query_count
    with pytest.raises(BudgetSpent):
        run_with_budget("resumed", query_count - 1)
    rows = read_results(tmp_path / "resumed")
    assert sum(row["queries"] + row["check_queries"] for row in rows) == backends[-1].query_count < query_count
    assert ("unfinished", "budget spent") in {(row["status"], row["stop"]) for row in rows}
    for row, expected_row in zip(rows, expected_rows, strict=True):
        assert row["status"] in ("unfinished", expected_row["status"])
    rows, examples = run_with_budget("resumed", 10**6)
    for column in ("status", "queries", "transform", "corruption_errors"):
        assert [row[column] for row in rows] == [row[column] for row in expected_rows]
    np.testing.assert_allclose(examples, expected_examples, atol=1e-6)


@every_driver_and_threat_model
def test_an_example_that_a_fresh_query_does_not_confirm_is_no_success(run_attack, name):
    images = toys.make_images(1)
    run = run_attack(name, images, victim=CorrectOnRepeatModule(images[0]), eps=get_large_radius(name), queries=200)
    assert run.check_queries[0] > 1
    assert not run.success[0]


@every_attack
def test_the_queries_depend_on_the_seed_and_not_on_the_batch_size(run_attack, name):
    images, eps = make_images_and_radius(3, ATTACKS[name].norms[0], 1.5)

    def record_run(**options):
        queried_images = set()
        if ATTACKS[name].surrogates == "required":
            options["surrogate"] = RecordingModule(queried_images, make_surrogate_weights())
        run = run_attack(name, images, victim=RecordingModule(queried_images), eps=eps, queries=40, **options)
        return run, queried_images

    batched, batched_queries = record_run(seed=3)
    sequential, sequential_queries = record_run(seed=3, batch=1)
    assert batched.queries.tolist() == sequential.queries.tolist()
    np.testing.assert_allclose(batched.examples, sequential.examples, atol=1e-6)
    assert sequential_queries == batched_queries
    assert (record_run(seed=4)[1] == batched_queries) == (name in DETERMINISTIC_ATTACKS)


@pytest.mark.parametrize("name", ["pgd", "auto"])
def test_small_batches_whose_rows_merge_give_the_same_results(run_attack, name):
    images = toys.make_images(40)
    eps = float(np.median(toys.compute_min_distances(images, "linf")))
    expected = run_attack(name, images, eps=eps, queries=100).success
    assert run_attack(name, images, eps=eps, queries=100, batch=6).success.tolist() == expected.tolist()
    assert 0 < expected.sum() < len(images)


@every_attack
@pytest.mark.parametrize("indices", [[1], [0, 1, 2]])
def test_a_misclassified_image_is_recorded_and_not_attacked(run_attack, name, indices):
    images = toys.make_images(3)
    labels = predict_labels(images)
    labels[indices] = (labels[indices] + 1) % 4
    run = run_attack(name, images, labels, eps=get_large_radius(name), queries=60)
    assert np.flatnonzero(run.status == "misclassified").tolist() == indices
    assert not (run.success[indices].any() or run.surrogate_queries[indices].any())
    assert run.queries[indices].any() == (name == "corruptions")  # Its accuracies cover every image.


@every_attack
def test_a_single_image_is_broken_at_a_huge_radius(run_attack, name):
    eps = {"linf": 1, "spatial": 180, "corruptions": 5}.get(ATTACKS[name].norms[0], 1e6)
    assert run_attack(name, toys.make_images(1), eps=eps, queries=MAX_QUERIES).success.all()


@pytest.mark.parametrize("has_eps", [True, False])
@pytest.mark.parametrize(
    ("name", "is_transfer"),
    [(name, False) for name in WHITE_BOX_ATTACKS + BLACK_BOX_ATTACKS] + [(name, True) for name in TRANSFER_ATTACKS],
)
def test_no_image_survives_on_a_constant_model(run_attack, name, is_transfer, has_eps):
    images = toys.make_images(20)
    images = images[predict_labels(images) == 0][:2]  # The constant label, which the surrogate predicts too.
    options = {"eps": get_large_radius(name) if has_eps else None, "queries": 150}
    run = run_attack(
        name, images, victim=ConstantModule(), surrogate=LinearModule() if is_transfer else None, **options
    )
    assert set(run.status) == {"unfinished"}
    assert set(run.stop) <= {"flat scores", "no starting point"}


@every_attack
@pytest.mark.parametrize("classes", [2, 3])
def test_a_model_with_few_classes_is_broken(run_attack, name, classes):
    settings = {"loss": "targeted-dlr"} if name == "apgd" else {}
    options = {"eps": scale_large_radius(ATTACKS[name].norms[0], 2), "queries": 2 * MAX_QUERIES, "settings": settings}
    assert run_attack(name, toys.make_images(2), classes=classes, **options).success.all()


@pytest.mark.parametrize("max_queries", [8, 400])
@pytest.mark.parametrize("name", WHITE_BOX_ATTACKS)
def test_a_zero_gradient_is_reported_unless_the_image_is_broken(run_attack, name, max_queries):
    """The radius is too small for a random start to succeed."""
    images, eps = make_images_and_radius(2, ATTACKS[name].norms[0], 1.2)
    run = run_attack(name, images, victim=RoundingModule(), eps=eps, queries=max_queries)
    assert run.zero_gradient.all()
    assert set(run.stop[~run.success]) in ({"zero gradient"}, {"masked gradient"})


@pytest.mark.parametrize("name", TRANSFER_ATTACKS)
def test_a_surrogate_with_a_zero_gradient_leaves_the_image_unfinished(run_attack, name):
    images = toys.make_images(2)
    eps = 1.2 * toys.compute_min_distances(images, ATTACKS[name].norms[0]).min()
    run = run_attack(name, images, surrogate=RoundingModule(), eps=eps)
    assert (set(run.status), set(run.stop)) == ({"unfinished"}, {"zero gradient"})


@pytest.mark.parametrize("name", ["auto", *BLACK_BOX_ATTACKS])
def test_a_zero_gradient_does_not_stop_a_black_box_search(run_attack, name):
    options = {"eps": get_large_radius(name), "pixels": "uint8", "queries": 2 * MAX_QUERIES}
    run = run_attack(name, toys.make_images(2), victim=RoundingModule(), **options)
    assert run.success.all()
    assert run.gradient_queries.max() <= 1


@every_attack
def test_an_image_with_a_nan_output_stops_no_other(run_attack, name):
    images = toys.make_images(3)
    images[1, 0, 0, 0] = NAN_MARKER
    eps = scale_large_radius(ATTACKS[name].norms[0], 2)
    run = run_attack(name, images, victim=NanWhenMarkedModule(), eps=eps, queries=2 * MAX_QUERIES)
    assert run.status.tolist() == ["broken", "misclassified", "broken"]


@every_attack_and_norm
def test_an_8_bit_example_is_adversarial_after_saving_as_png(run_attack, name, norm):
    """The first image is a third of an 8-bit level from the decision boundary."""
    images = np.concatenate([select_images_at_distance(0.3 / 255, "linf", 1), toys.make_images(1)])
    run = run_attack(name, images, norm=norm, eps=LARGE_RADII[norm], pixels="uint8", queries=MAX_QUERIES)
    assert run.success[0]
    for example, label in zip(run.examples[run.success], run.label[run.success], strict=True):
        file = BytesIO()
        Image.fromarray(np.rint(example * 255).astype(np.uint8).transpose(1, 2, 0)).save(file, "PNG")
        saved_example = np.asarray(Image.open(file)).transpose(2, 0, 1) / np.float32(255)
        assert np.array_equal(saved_example, example)
        assert predict_labels(saved_example[None]) != label


@pytest.mark.parametrize("name", [name for name in ATTACK_NAMES if ATTACKS[name].norms[0] in ("linf", "l2", "l1")])
def test_a_misclassification_by_noise_alone_is_no_success(run_attack, name):
    """Noise changes these images' labels about one time in twelve, and the radius is too small to change that."""
    images = select_images_at_distance(1.4 * 0.02, "l2", 2)
    options = {"draws": 1} if name == "pgd" else {}
    run = run_attack(name, images, victim=NoisyModule(), eps=1e-6, queries=150, **options)
    assert not run.success.any()
    assert (run.check_queries >= 20).all()


@pytest.mark.parametrize(
    "name", ["auto", "fgsm", "deepfool", "fmn", "auto-score", "auto-label", "hopskipjump", *TRANSFORM_ATTACKS]
)
def test_a_stochastic_model_is_broken_although_its_nearest_examples_fail_the_vote(run_attack, name):
    options = {"draws": 4} if name in GRADIENT_ATTACKS else {}
    images = toys.make_images(2, seed=4).repeat(2, axis=0)  # Twice each, as the noise is not seeded.
    run = run_attack(name, images, victim=NoisyModule(), queries=600, **options)
    assert (run.status == "broken").reshape(2, 2).any(axis=1).all()


def test_a_radius_search_ignores_successes_that_are_due_to_noise(run_attack):
    """Noise changes this image's label one time in fifty. A search that follows those needs five checks or more."""
    run = run_attack("auto-score", toys.make_images(2, seed=4)[[0] * 9], victim=NoisyModule(), queries=600)
    assert np.median(run.check_queries) <= 20 * (1 + 4)


@pytest.mark.parametrize(
    "name",
    [name for name in ATTACK_NAMES if ATTACKS[name].access == "label" and ATTACKS[name].targeted and name != "spatial"],
)
def test_a_failed_initialization_is_bounded_and_stops_no_other_image(run_attack, name):
    images = toys.make_images(30)
    labels = toys.compute_logits(images)[:, :3].argmax(axis=1)
    targets = (labels + 1) % 3
    targets[0] = 3
    options = {"limit": 2, "targets": targets, "target": "file", "queries": 400}
    run = run_attack(name, images, labels, victim=UnreachableClassModule(), **options)
    assert (run.stop[0], run.success.tolist()) == ("no starting point", [False, True])
    transfer_queries = 22 if isinstance(name, NameWithSurrogate) else 0
    assert 0 < run.queries[0] <= 100 + transfer_queries


@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize(
    ("name", "setting"),
    [("evolutionary", "pull"), ("evolutionary", "sigma"), ("boundary", "sphere_step"), ("boundary", "source_step")],
)
def test_a_fractional_setting_may_be_0_or_1(run_attack, name, setting, value):
    assert run_attack(name, toys.make_images(2), norm="l2", queries=80, settings={setting: value}).success.all()


def test_each_image_keeps_the_restart_that_breaks_it(run_attack):
    """The steps are too small to matter, so each restart is a random guess."""
    images = select_images_at_distance(0.004, "linf", 8)
    run = run_attack("pgd", images, eps=0.08, settings={"steps": 1, "step_size": 1e-6, "restarts": 100})
    assert run.success.all()
    assert len(set(run.queries)) > 2


@pytest.mark.parametrize("name", [name for name in TRANSFER_ATTACKS if name != "pgd"])
def test_a_transfer_attack_queries_the_victim_once(run_attack, name):
    options = (
        {"settings": {"kappa": 8, "rounds": 2, "steps": 40, "constant": 100}}
        if ATTACKS[name].finds_smallest
        else {"eps": 0.25}
    )
    surrogate = LinearModule(make_surrogate_weights())
    run = run_attack(name, toys.make_images(4), surrogate=surrogate, use_short_settings=name == "bsr", **options)
    assert run.success.all()
    assert (run.queries == 1).all()
    assert not run.gradient_queries.any()


def test_guided_falls_back_to_auto_score_when_its_surrogate_has_no_gradient(run_attack):
    run = run_attack("guided", toys.make_images(3), surrogate=RoundingModule(), eps=0.1)
    assert set(run.stage) == {"auto-score"}
