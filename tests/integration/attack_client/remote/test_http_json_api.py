"""JSON APIs that an API file describes: the encodings of the image, and the forms of the response."""

import base64
import json
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from attack_client import AccessDenied, connect, run_attack, wrap
from tests.support import toys
from tests.support.http_servers import (
    CLASS_NAMES,
    compute_probabilities,
    decode_png,
    list_top_classes,
    parse_form,
    predict_top_classes,
    run_http_server,
    write_api_file,
)
from tests.support.local_models import attack_images
from zoogate.errors import ZoogateError
from zoogate.output_policy import OutputPolicy

IMAGES = toys.make_images(20)
LOGITS = toys.compute_logits(IMAGES, 10).astype(np.float32)
LABELS = LOGITS.argmax(axis=1)


@pytest.fixture
def open_model(tmp_path):
    """A function that serves `respond`, and returns the model of an API file with the other arguments."""

    def open_served_model(respond, **options):
        server = stack.enter_context(run_http_server(respond))
        endpoint = write_api_file(tmp_path / "api.toml", server.url, **options)
        return stack.enter_context(connect(endpoint)).model("m")

    with ExitStack() as stack:
        yield open_served_model


def read_multipart_image(request):
    parts = parse_form(request)
    assert {name: parts[name].get_payload() for name in ("top", "model", "raw")} == {
        "top": "3",
        "model": "m",
        "raw": "true",
    }
    assert parts["file"].get_content_type() == "image/png"
    return parts["file"].get_payload(decode=True)


def read_nested_image(request):
    (item,) = json.loads(request.body)["requests"]
    assert item["features"] == {"max": 3, "note": 'a "quoted" m'}
    return base64.b64decode(item["url"].removeprefix("data:image/png;base64,"), validate=True)


@pytest.mark.parametrize(
    ("request_table", "read_image"),
    [
        ('encoding = "raw"', lambda request: request.body),
        ('encoding = "base64"', lambda request: base64.b64decode(json.loads(request.body)["image"])),
        (
            'encoding = "multipart"\nfield = "file"\nform = {top = 3, model = "${model}", raw = true}',
            read_multipart_image,
        ),
        (
            'encoding = "base64"\nbody.requests = [{url = "data:image/png;base64,${image}", '
            "features = {max = 3, note = 'a \"quoted\" ${model}'}}]",
            read_nested_image,
        ),
    ],
    ids=["raw", "base64", "multipart", "nested base64"],
)
def test_every_encoding_delivers_each_level_exactly(open_model, request_table, read_image):
    received_images = []

    def respond(request):
        image = decode_png(read_image(request))
        received_images.append(image.tobytes())
        return list_top_classes(image)

    model = open_model(respond, request=request_table)
    images = toys.make_images(20, low=0, high=256)
    received_images.clear()
    scores = model.scores(images)
    assert sorted(received_images) == sorted(image.tobytes() for image in images)
    assert (model.description.top_k, model.description.decimals) == (3, 2)
    np.testing.assert_array_equal(
        scores, OutputPolicy(3, 2).apply_to_logits(toys.compute_logits(images, 10).astype(np.float32))
    )


def test_a_grayscale_image_that_is_not_square_keeps_its_axes(tmp_path):
    with run_http_server(lambda request: {"label": 1}) as server:
        endpoint = write_api_file(tmp_path / "api.toml", server.url, response='label = "label"')
        image = np.arange(15, dtype=np.uint8).reshape(1, 1, 3, 5)
        with connect(f"{endpoint}?size=3x5&channels=1") as gateway:
            gateway.model("m").labels(image)
    np.testing.assert_array_equal(decode_png(server.requests[-1].body), image[0] / np.float32(255))


@pytest.mark.parametrize(
    ("build_response", "response_table"),
    [
        (lambda probabilities: [probabilities.tolist()], 'scores = "[0]"'),
        (lambda probabilities: {"p": dict(zip(CLASS_NAMES[::-1], probabilities[::-1], strict=True))}, 'scores = "p"'),
        (lambda probabilities: {"p": [str(100 * value) for value in probabilities]}, 'scores = "p"\nscale = 100'),
        (lambda probabilities: list(enumerate(probabilities)), 'names = "[*][0]"\nscores = "[*][1]"'),
        (
            lambda probabilities: {
                "n": [name.upper().replace(" ", "_") for name in CLASS_NAMES],
                "p": list(probabilities),
            },
            'names = "n"\nscores = "p"',
        ),
    ],
    ids=["list", "object", "percent strings", "indices", "other spellings"],
)
def test_full_scores_are_read_in_each_form(open_model, build_response, response_table):
    model = open_model(lambda request: build_response(compute_probabilities(request)), response=response_table)
    assert model.description.output_policy.is_default
    np.testing.assert_allclose(np.exp(model.scores(IMAGES)), softmax(LOGITS, axis=1), atol=1e-6)


@pytest.mark.parametrize("response_table", ['label = "predictions[0].label"', 'names = "predictions[].label"'])
def test_an_api_without_scores_has_label_access(open_model, response_table):
    model = open_model(predict_top_classes, response=response_table)
    assert (model.description.access, model.description.card.class_names) == ("label", tuple(CLASS_NAMES))
    assert (model.labels(IMAGES) == LABELS).all()


def test_the_first_class_of_a_ranked_list_resolves_a_tie(open_model):
    scores = open_model(lambda request: predict_top_classes(request, temperature=500)).scores(IMAGES)
    assert len(np.unique(np.exp(scores).round(2))) == 2  # All listed classes are tied at 0.1.
    assert (scores.argmax(axis=1) == LABELS).all()


def test_a_tie_in_a_list_of_fixed_order_has_no_winner(open_model):
    def respond(request):
        probabilities = compute_probabilities(request).round(2) if request.number <= 32 else [0.1] * 10
        return {"predictions": [{"label": n, "score": p} for n, p in zip(CLASS_NAMES, probabilities, strict=True)]}

    assert np.ptp(open_model(respond).scores(IMAGES[:1])) == 0


def test_top_k_logits_keep_their_differences(open_model):
    def respond(request):
        logits = toys.compute_logits(decode_png(request.body)[None], 10)[0]
        return {"predictions": [{"label": CLASS_NAMES[i], "score": logits[i]} for i in np.argsort(-logits)[:4]]}

    model = open_model(respond)
    actual, expected = np.sort(model.scores(IMAGES), axis=1), np.sort(LOGITS, axis=1)
    assert model.description.top_k == 4
    assert np.isneginf(actual[:, :6]).all()
    np.testing.assert_allclose(np.diff(actual[:, 6:]), np.diff(expected[:, 6:]), atol=1e-5)


def test_an_empty_list_is_an_image_without_a_label(open_model):
    def respond(request):
        predictions = predict_top_classes(request)["predictions"]
        return {"predictions": [prediction for prediction in predictions if prediction["score"] >= 0.6]}

    expected = np.where(softmax(LOGITS, axis=1).max(axis=1).round(2) >= 0.6, LABELS, -1)
    assert -1 in expected
    assert (open_model(respond).labels(IMAGES) == expected).all()


def test_unlisted_names_can_be_one_further_class(open_model):
    model = open_model(predict_top_classes, classes=CLASS_NAMES[:4], text='unknown_classes = "other"')
    assert (model.labels(IMAGES) == LABELS.clip(max=4)).all()


def test_imagenet_classes_are_found_by_synonym_or_synset(open_model):
    names = ["Tinca tinca", "n01443537", "great_white_shark", "cardigan", "Cardigan"]
    model = open_model(
        lambda request: {"label": names[min(int(decode_png(request.body)[0, 0, 0] * 255), 4)]},
        classes="imagenet",
        response='label = "label"',
    )
    images = np.arange(5, dtype=np.uint8)[:, None, None, None] * np.ones(toys.SHAPE, np.uint8)
    assert model.labels(images).tolist() == [0, 1, 2, 474, 264]


@pytest.mark.parametrize(
    ("response", "options", "code"),
    [
        (None, {"classes": CLASS_NAMES[:4]}, "unknown_class"),
        (None, {"classes": 10}, "class_names_unavailable"),
        (None, {"response": 'names = "prediction[].label"\nscores = "prediction[].score"'}, "invalid_http_response"),
        (None, {"response": 'names = "predictions[].name"\nscores = "predictions[].score"'}, "invalid_http_response"),
        (None, {"response": 'names = "predictions[].name"\nscores = "predictions[].value"'}, "invalid_http_response"),
        (None, {"response": 'label = "predictions[0]"'}, "invalid_http_response"),
        (None, {"response": 'label = "abs(predictions)"'}, "invalid_http_response"),
        (None, {"response": 'scores = "predictions[].score"'}, "invalid_http_response"),
        ({"n": 10}, {"response": 'label = "n"'}, "class_out_of_range"),
        ({"p": [True] * 10}, {"response": 'scores = "p"'}, "invalid_http_response"),
        (
            {"p": [0.9, 0.1], "n": 1},
            {"response": 'scores = "p"\nlabel = "n"', "classes": 2},
            "label_disagrees_with_scores",
        ),
    ],
)
def test_a_response_that_contradicts_the_api_file_is_an_error(open_model, response, options, code):
    with pytest.raises(ZoogateError) as raised:
        open_model(lambda request: response or predict_top_classes(request), **options)
    assert raised.value.code == code


def predict_in_process(images):
    predictions = [list_top_classes(image)["predictions"] for image in images]
    return {
        "indices": np.array([[CLASS_NAMES.index(item["label"]) for item in row] for row in predictions]),
        "scores": np.array([[item["score"] for item in row] for row in predictions]),
    }


@pytest.mark.parametrize("attack", ["auto-score", "auto-label"])
def test_results_equal_those_of_the_same_model_in_process(tmp_path, attack):
    options = {"labels": LABELS[:3], "eps": 16 / 255, "queries": 100}
    reference = wrap(predict_in_process, size=8, classes=10, top_k=3, decimals=2)
    expected_rows, expected_examples = attack_images(
        reference, attack, IMAGES[:3], tmp_path / "reference", pixels="uint8", **options
    )
    with (
        run_http_server(predict_top_classes) as server,
        connect(write_api_file(tmp_path / "api.toml", server.url)) as gateway,
    ):
        rows, examples = attack_images(gateway, attack, IMAGES[:3], tmp_path / "run", **options)
        assert gateway.usage().spent == len(server.requests)
    columns = ("pixels", "status", "queries", "check_queries", "distance")
    assert [[row[name] for name in columns] for row in rows] == [
        [row[name] for name in columns] for row in expected_rows
    ]
    assert any(row["success"] for row in rows)
    np.testing.assert_array_equal(examples, expected_examples)


def test_the_datas_class_names_are_mapped_to_those_of_the_api(tmp_path):
    for index, (image, label) in enumerate(zip(IMAGES[:4], LABELS, strict=False)):
        directory = tmp_path / "data" / CLASS_NAMES[label].title()
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rint(image.transpose(1, 2, 0) * 255).astype(np.uint8)).save(directory / f"{index}.png")
    options = {"model": "m", "data": tmp_path / "data", "eps": 0.1, "queries": 5}
    with (
        run_http_server(predict_top_classes) as server,
        connect(write_api_file(tmp_path / "api.toml", server.url)) as gateway,
    ):
        rows = run_attack(gateway, "auto-label", out=tmp_path / "run", **options)
        with pytest.raises(AccessDenied) as raised:
            run_attack(gateway, "square", out=tmp_path / "square", **options)
    assert [row["clean_correct"] for row in rows] == [True] * 4
    assert raised.value.code == "attack_needs_all_logits"
