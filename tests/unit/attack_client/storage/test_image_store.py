import sqlite3
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from attack_client.storage.image_codec import decode_image, encode_image
from attack_client.storage.image_store import ImageStore
from tests.support.input_errors import raises_error

FLOAT_IMAGES = arrays(np.float32, (2, 3, 4), elements=st.floats(0, 1, width=32) | st.just(-0.0))
QUANTIZED_IMAGES = arrays(np.uint8, (2, 3, 4)).map(lambda pixels: pixels / np.float32(255))
IMAGE = np.random.default_rng(0).integers(0, 256, (3, 32, 32)).astype(np.float32) / 255
SIGNS = np.random.default_rng(1).choice(np.float32([-1, 1]), IMAGE.shape)


@given(FLOAT_IMAGES | QUANTIZED_IMAGES, FLOAT_IMAGES | QUANTIZED_IMAGES)
def test_decoding_restores_every_bit(image, reference):
    image = np.asfortranarray(image)
    assert decode_image(encode_image(image, reference), reference).tobytes() == image.tobytes()


def test_example_at_a_corner_of_the_ball_takes_under_three_bits_a_value():
    example = (IMAGE + np.float32(0.0313724) * SIGNS).clip(0, 1)
    assert len(encode_image(example, IMAGE)) < example.size * 3 / 8


@pytest.mark.parametrize(
    "statement", ["UPDATE images SET content = substr(content, 1, 99)", "UPDATE images SET digest = 1"]
)
def test_damaged_example_is_an_error(statement, tmp_path):
    path, example = tmp_path / "examples?#%.sqlite", (IMAGE + 0.01 * SIGNS).clip(0, 1)
    with closing(ImageStore(path, create=True)) as store:
        store.write_image(7, example, IMAGE)
        assert np.array_equal(store.read_image(7, IMAGE), example)
    with closing(sqlite3.connect(path, autocommit=True)) as database:
        database.execute(statement)
    with closing(ImageStore(path)) as store, raises_error("image_store_unusable"):
        store.read_image(7, IMAGE)
