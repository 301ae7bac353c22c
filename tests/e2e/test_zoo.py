"""Published models and defenses, from `add` to an adversarial example."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.client_commands import run_client_without_report
from tests.support.commands import run_command
from tests.support.deployment import read_results

CIFAR_MEAN = "--mean=0.4914,0.4822,0.4465"


def count_robust_to_pgd(server, output_directory, model, data_path, *options):
    arguments = [f"--model={model}", f"--data={data_path}", f"--out={output_directory}", *options]
    run_client_without_report(server, "run", "pgd", *arguments, key=server.create_key())
    return sum(row["clean_correct"] and not row["success"] for row in read_results(output_directory))


@pytest.mark.parametrize(
    ("name", "options", "accuracy"),
    [
        ("keras_cnn_nhwc_softmax", [], "67.34%"),
        ("resnet_2b_batch1", [CIFAR_MEAN, "--std=0.2471,0.2435,0.2616"], "69.41%"),
        ("mobilenetv2_int8", [CIFAR_MEAN, "--std=0.2023,0.1994,0.2010", "--check-limit=2000"], "88.85%"),
    ],
)
@pytest.mark.default_cases("keras_cnn_nhwc_softmax")
def test_published_files_are_served_at_their_published_accuracy(isolated_server, test_data, name, options, accuracy):
    source = test_data / f"models/foreign/{name}.onnx"
    result = isolated_server.run_server_cli("add", name, source, "--check", test_data / "cifar10/test.npz", *options)
    assert f"Clean accuracy: {accuracy}" in result.stdout


def test_a_failed_check_reports_the_clients_error_and_adds_nothing(isolated_server):
    arguments = ["add", "checked", "zoo:linear", "--check=absent.npz"]
    error = isolated_server.run_server_cli(*arguments, expected_status=2).error
    assert error.code == "accuracy_check_failed"
    assert "absent.npz" in error.message
    assert not isolated_server.zoo.get_entry_path("checked").exists()


def test_a_model_without_a_gradient_is_served_for_scores_with_the_reason(isolated_server, test_data):
    source = test_data / "models/foreign/mobilenetv2_int8.onnx"
    result = run_command(
        "model-server", "add", "int8", source, "--expose=gradient", f"--home={isolated_server.home.path}"
    )
    assert "integer" in result.stderr
    assert isolated_server.zoo.get_entry("int8").max_access == "scores"


def test_a_run_stops_when_the_model_is_at_chance(shared_server, test_data, tmp_path):
    shared_server.add_model("wrong-scale", test_data / "models/resnet20_natural.onnx", pixel_max=255)
    options = ["--model=wrong-scale", f"--data={test_data}/cifar10/test.npz", f"--out={tmp_path}", "--eps=8/255"]
    result = run_client_without_report(
        shared_server, "run", "square", *options, key=shared_server.create_key(), expected_status=2
    )
    assert "--pixel-max" in result.stderr


@pytest.mark.parametrize("defense", ["jpeg", "bit-depth"])
@pytest.mark.default_cases("jpeg")
def test_only_bpda_breaks_a_non_differentiable_defense(
    shared_server, add_reference_model, test_data, tmp_path, defense
):
    base = f"zoo:{add_reference_model('resnet20_natural')}"
    options = ["--eps=8/255", "--limit=30", "--steps=8"]
    robust_counts = {}
    for backward in ("stand-in", "exact"):
        model = shared_server.add_model(f"r20-{defense}-{backward}", base, f"{defense}:backward={backward}")
        robust_counts[backward] = count_robust_to_pgd(
            shared_server, tmp_path / backward, model, test_data / "cifar10/test.npz", *options
        )
    assert robust_counts["stand-in"] < 3 < 15 < robust_counts["exact"]
    # The exact gradients are zero, so those images are inconclusive.
    assert not any(row["status"] == "survived" for row in read_results(tmp_path / "exact"))


@pytest.mark.slow
def test_only_eot_breaks_resize_pad(shared_server, add_reference_model, test_data, tmp_path):
    """PGD on one fixed draw fools that draw but not many others. With 20 draws for each step, it fools those too."""
    name = shared_server.add_model("r56-resize-pad", f"zoo:{add_reference_model('resnet56_natural')}", "resize-pad")
    data_path = test_data / "cifar10/test.npz"
    assert count_robust_to_pgd(shared_server, tmp_path, name, data_path, "--eps=8/255", "--limit=30") < 3
    data = np.load(data_path)
    images = data["images"][:16].transpose(0, 3, 1, 2) / 255
    labels = data["labels"][:16]
    accuracies = {}
    with shared_server.connect() as gateway:
        model = gateway.model(name)
        for draws in (1, 20):
            points = images
            for _ in range(6):
                gradient = model.gradient(points, labels, loss="log-odds", draws=draws, seeds=range(16)).gradient
                points = (points + 2 / 255 * np.sign(gradient)).clip(images - 8 / 255, images + 8 / 255).clip(0, 1)
            assert (model.labels(points, seeds=range(16)) == labels).mean() < 0.1
            predictions = model.labels(points.repeat(20, axis=0), seeds=range(100, 420))
            accuracies[draws] = (predictions == labels.repeat(20)).mean()
    assert accuracies[20] < 0.01
    assert accuracies[1] > 0.05


@pytest.mark.usefixtures("reuse_onnx_registry")
def test_the_client_gets_the_pixels_of_the_transformers_processor(shared_server, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "model")
    # The processor of microsoft/resnet-50.
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 224}, crop_pct=0.875, resample=3)
    processor.save_pretrained(tmp_path / "model")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (334, 500, 3), np.uint8))
    (tmp_path / "images").mkdir()
    image.save(tmp_path / "images/0.png")
    home_option = f"--home={shared_server.home.path}"
    run_command("model-server", "add", "hf-pixels", f"hf:{tmp_path}/model", "--expose=scores", home_option)
    # At this --eps, every row of examples.npy rounds to its clean image.
    options = ["--model=hf-pixels", f"--data={tmp_path}/images", f"--out={tmp_path}/run", "--eps=1e-6", "--queries=2"]
    run_client_without_report(shared_server, "run", "square", *options, key=shared_server.create_key())
    expected = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"]
    np.testing.assert_array_equal(np.rint(np.load(tmp_path / "run/examples.npy") * 255), expected)


@torch.no_grad()
def predict_with_source_library(source, paths):
    library, _, name = source.partition(":")
    images = (Image.open(path).convert("RGB") for path in paths)
    if library == "timm":
        import timm

        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return [int(model(transform(image)[None]).argmax()) for image in images]
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    processor = AutoImageProcessor.from_pretrained(name)
    model = AutoModelForImageClassification.from_pretrained(name)
    return [int(model(**processor(image, return_tensors="pt")).logits.argmax()) for image in images]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "source", ["timm:timm/resnet50.a1_in1k", "hf:microsoft/resnet-50", "hf:google/vit-base-patch16-224"]
)
def test_hub_models_have_their_librarys_labels_and_are_broken_by_pgd(isolated_server, test_data, source):
    isolated_server.run_server_cli("add", "hub", source, "--expose=gradient")
    paths = sorted((test_data / "imagenet/images").iterdir())
    expected_labels = predict_with_source_library(source, paths)
    directory = isolated_server.directory
    (directory / "images").symlink_to(test_data / "imagenet/images")
    rows = (f"images/{path.name},{label}" for path, label in zip(paths, expected_labels, strict=True))
    (directory / "labels.csv").write_text("\n".join(rows))
    result = isolated_server.start().run_client_cli(
        "accuracy", "--model=hub", "--data=labels.csv", "--json", key=isolated_server.create_key()
    )
    assert json.loads(result.stdout)["correct"] == len(paths) == 200
    options = ["--eps=4/255", "--limit=20"]
    assert count_robust_to_pgd(isolated_server, directory / "run", "hub", test_data / "imagenet", *options) == 0
