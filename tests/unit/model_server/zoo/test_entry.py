"""The stored form of a zoo entry does not depend on the names of Python fields."""

import json

from model_server.defenses import DefenseSpec
from model_server.detection.mode import DetectorMode
from model_server.runtime.pipeline import Graph, Pipeline
from model_server.runtime.precision import Precision
from model_server.zoo.entry import Entry, decode_entry, encode_entry
from zoogate.access import Access
from zoogate.model_card import Framing, ModelCard


def test_an_entry_with_every_optional_value_has_its_stored_keys():
    framing = Framing(0.9, "bilinear", floor_crop=True, border_color=(1, 2, 3), torch_resampling=True)
    defended = Pipeline((DefenseSpec("noise", {"sigma": 0.1}),), (Graph("aa", True),))
    pipeline = Pipeline((), (defended, Graph("bb", False)))
    card = ModelCard((3, 8, 9), 2, ("cat", "dog"), framing)
    entry = Entry("m", "zoo:a,b", Access.SCORES, card, pipeline, 7, "trades", DetectorMode.REFUSE, Precision("tf32"))
    stored = {
        "format": 1,
        "source": "zoo:a,b",
        "expose": "scores",
        "card": {
            "shape": [3, 8, 9],
            "classes": 2,
            "class_names": ["cat", "dog"],
            "framing": {
                "crop_fraction": 0.9,
                "interpolation": "bilinear",
                "squash": False,
                "floor_crop": True,
                "border_color": [1, 2, 3],
                "torch_resampling": True,
            },
        },
        "pipeline": {
            "defenses": [],
            "members": [
                {
                    "defenses": [{"name": "noise", "settings": {"sigma": 0.1}}],
                    "members": [{"digest": "aa", "batchable": True}],
                },
                {"digest": "bb", "batchable": False},
            ],
        },
        "parameters": 7,
        "training": "trades",
        "watch": "refuse",
        "precision": "tf32",
    }
    assert json.loads(json.dumps(encode_entry(entry))) == stored
    assert decode_entry("m", stored) == entry


def test_default_values_add_no_key_that_the_first_release_lacks():
    entry = Entry("m", "m.onnx", Access.LABEL, ModelCard((1, 8, 8), 2), Pipeline((), (Graph("aa", True),)), 0, "")
    stored = encode_entry(entry)
    assert "precision" not in stored
    assert list(stored["card"]["framing"]) == ["crop_fraction", "interpolation", "squash"]
