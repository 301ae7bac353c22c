"""`export_examples` on torch modules. Expected predictions come from the toy model's closed form."""

import csv

import numpy as np
import pytest
import torch
from PIL import Image

from attack_client import evaluate, evaluate_suite, export_examples
from attack_client.data import open_dataset
from attack_client.data.memory import open_memory_source
from tests.support import toys
from tests.support.input_errors import raises_error
from tests.support.local_models import LinearModule, NoisyModule
from zoogate.model_card import Framing, ModelCard

IMAGES = toys.make_images(12)
LABELS = toys.compute_logits(IMAGES).argmax(axis=1)
# It crops image files, and its class names look like the indices of other classes.
CARD = ModelCard(toys.SHAPE, 4, ("1", "2", "3", "0"), Framing(crop_fraction=0.5))
ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}


class CountingModule(LinearModule):
    """Records the 8-bit images that it sees, which excludes the probes."""

    def __init__(self):
        super().__init__()
        self.seen_images = []

    def forward(self, images):
        self.seen_images += [image for image in images if torch.equal((image * 255).round() / 255, image)]
        return super().forward(images)


class OffGridModule(LinearModule):
    """Predicts the clean label of every 8-bit image, so that no PNG can fool it."""

    def forward(self, images):
        is_quantized = ((images * 255 - (images * 255).round()).abs() < 1e-3).flatten(1).all(dim=1)
        nearest = torch.cdist(images.flatten(1), torch.from_numpy(IMAGES).flatten(1)).argmin(dim=1)
        return torch.where(is_quantized[:, None], torch.eye(4)[LABELS[nearest]].reshape(-1, 4), super().forward(images))


def run_evaluation(module=None, images=IMAGES, **options):
    options = {"attack": "pgd", "eps": 8 / 255, "verbose": False} | options
    return evaluate(module or LinearModule(), images, LABELS, **options)


def read_records(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_images(dataset):
    return np.stack([dataset.read_image(sample) for sample in range(len(dataset))])


def count_broken(result):
    return result.rows["status"].to_pylist().count("broken")


@pytest.fixture(scope="module")
def linf_result():
    return run_evaluation()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eps": 7.5 / 255},
        {"norm": "l2", "eps": 0.3},
        {"norm": "l2", "eps": 0.6, "target": "least-likely"},
        {"eps": 16 / 255, "kappa": 1.0},
        {"attack": "fmn", "norm": "l2", "eps": None},
        {"attack": "fmn", "norm": "l1", "eps": 3},
        {"images": IMAGES + np.float32(0.001)},
    ],
    ids=["linf", "between levels", "l2", "targeted", "kappa", "minimum norm", "l1", "float images"],
)
def test_png_that_data_reads_back_is_adversarial_and_inside_the_ball(options, tmp_path):
    result = run_evaluation(**options)
    export = export_examples(result, tmp_path, model=LinearModule())
    dataset, records = open_dataset(tmp_path, CARD), read_records(tmp_path / "labels.csv")
    examples, indices = read_images(dataset), [int(record["source_index"]) for record in records]
    assert len(dataset) == export.example_count == count_broken(result) > 0
    assert dataset.labels.tolist() == LABELS[indices].tolist()

    logits = toys.compute_logits(examples)
    assert logits.argmax(axis=1).tolist() == [int(record["prediction"]) for record in records]
    assert (logits.max(axis=1) - logits[range(len(logits)), dataset.labels] > options.get("kappa", 0)).all()
    if "target" in options:
        assert logits.argmax(axis=1).tolist() == dataset.targets.tolist()
    differences = (examples.astype(float) - options.get("images", IMAGES)[indices]).reshape(len(examples), -1)
    distances = np.linalg.norm(differences, ORDERS[options.get("norm", "linf")], axis=1)
    assert distances == pytest.approx([float(record["distance"]) for record in records], rel=1e-5)
    assert distances.max() <= (options.get("eps", 8 / 255) or np.inf) * (1 + 1e-5)


def test_rounding_is_repaired_and_its_queries_are_counted(tmp_path):
    result, module = run_evaluation(CountingModule(), attack="fmn", norm="l2", eps=None), CountingModule()
    naive_logits = toys.compute_logits(np.rint(result.adversarial_examples * 255) / 255)
    assert (naive_logits.argmax(axis=1) == LABELS).any()
    export = export_examples(result, tmp_path, model=module)
    assert (export.example_count, export.audited_query_count) == (len(IMAGES), 0)
    assert export.query_count == len(module.seen_images) > len(IMAGES)


def test_png_is_not_cropped_when_a_dataset_yields_it(linf_result, tmp_path):
    export_examples(linf_result, tmp_path, model=LinearModule())
    dataset = open_dataset(tmp_path, CARD)
    with Image.open(tmp_path / dataset.files[0]) as image:
        assert np.array_equal(open_memory_source([image]).create_dataset(CARD).read_image(0), dataset.read_image(0))


def test_example_that_no_rounding_keeps_is_listed_and_not_written(tmp_path):
    result = run_evaluation(OffGridModule(), eps=7.5 / 255)
    export = export_examples(result, tmp_path, model=OffGridModule())
    assert export.skipped_counts == {"not adversarial in 8 bits": count_broken(result)}
    assert len(read_records(tmp_path / "skipped.csv")) == count_broken(result) > 0
    assert not list(tmp_path.glob("*.png"))


def test_radius_below_one_level_has_no_png(tmp_path):
    boundary_images = run_evaluation(attack="fmn", eps=None).adversarial_examples
    result = evaluate(LinearModule(), np.rint(boundary_images * 255) / 255, attack="pgd", eps=0.9 / 255, verbose=False)
    export = export_examples(result, tmp_path, model=LinearModule())
    assert (export.skipped_counts, export.query_count) == (
        {"no 8-bit image in the threat model": count_broken(result)},
        0,
    )


def test_stochastic_model_must_be_fooled_in_two_votes(tmp_path):
    result = run_evaluation(NoisyModule(), eps=32 / 255, steps=5, limit=3)
    export = export_examples(result, tmp_path, model=NoisyModule())
    assert export.query_count >= 2 * 20 * export.example_count > 0


def test_npz_has_the_exact_examples_and_needs_no_model(linf_result, tmp_path):
    export_examples(linf_result, tmp_path, format="npz")
    dataset = open_dataset(tmp_path / "examples.npz", CARD)
    indices = np.load(tmp_path / "examples.npz")["source_index"]
    assert len(indices) == count_broken(linf_result)
    assert read_images(dataset).tobytes() == linf_result.adversarial_examples[indices].tobytes()
    assert dataset.labels.tolist() == LABELS[indices].tolist()


def test_8_bit_examples_need_no_model(tmp_path):
    result = run_evaluation(pixels="uint8")
    assert export_examples(result, tmp_path).query_count == 0
    indices = [int(record["source_index"]) for record in read_records(tmp_path / "labels.csv")]
    assert np.array_equal(read_images(open_dataset(tmp_path, CARD)), result.adversarial_examples[indices])


def test_study_exports_the_models_that_are_passed(tmp_path):
    (tmp_path / "suite.toml").write_text('threats = [{norm = "linf", eps = "8/255"}]\nattacks = ["pgd", "fgsm"]')
    modules = {"=a/b": LinearModule(), "other": LinearModule()}
    result = evaluate_suite(tmp_path / "suite.toml", modules, IMAGES, LABELS, verbose=False)
    export_examples(result, tmp_path / "out", model={"=a/b": LinearModule()}, attacks="pgd")
    assert {(record["model"], record["attack"]) for record in read_records(tmp_path / "out/labels.csv")} == {
        ("'=a/b", "pgd")
    }
    dataset = open_dataset(tmp_path / "out", CARD)
    assert (toys.compute_logits(read_images(dataset)).argmax(axis=1) != dataset.labels).all()


def test_module_for_channels_last_images_is_opened_again(tmp_path):
    class ChannelsLastModule(LinearModule):
        def forward(self, images):
            return super().forward(images.permute(0, 3, 1, 2))

    result = run_evaluation(ChannelsLastModule(), IMAGES.transpose(0, 2, 3, 1))
    assert export_examples(result, tmp_path, model=ChannelsLastModule()).example_count == count_broken(result) > 0


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({}, "model_required"),
        ({"model": LinearModule(toys.make_weights(seed=3))}, "model_changed"),
        ({"model": LinearModule(), "mean": 0.1}, "model_changed"),
        ({"mean": 0.1}, "option_not_applicable"),
        ({"format": "jpeg"}, "unknown_format"),
        ({"attacks": "square"}, "unknown_attack"),
    ],
)
def test_rejected_export_leaves_nothing(options, code, linf_result, tmp_path):
    with raises_error(code):
        export_examples(linf_result, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["labels.csv", "queries/notes.txt"])
def test_existing_files_are_never_overwritten(name, linf_result, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    for out, code in [(tmp_path, "output_not_empty"), (tmp_path / name, "output_not_a_directory")]:
        with raises_error(code):
            export_examples(linf_result, out, model=LinearModule())
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_run_without_examples_is_rejected(tmp_path):
    with raises_error("no_examples"):
        export_examples(run_evaluation(eps=1e-5), tmp_path, format="npz")
