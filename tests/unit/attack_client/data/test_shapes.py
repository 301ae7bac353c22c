import numpy as np
import pytest
from PIL import Image

from attack_client.data import infer_image_shape
from tests.support.input_errors import raises_error


@pytest.mark.parametrize(
    ("stored_shape", "expected_shape"),
    [((2, 6, 5, 3), (3, 6, 5)), ((2, 3, 6, 5), (3, 6, 5)), ((2, 6, 5), (1, 6, 5)), ((2, 4, 6, 5), (4, 6, 5))],
)
def test_shape_of_an_array_is_channels_first(stored_shape, expected_shape, tmp_path):
    np.savez(tmp_path / "a.npz", x_test=np.zeros(stored_shape), x_train=np.zeros((1, 9, 9)))
    np.save(tmp_path / "a.npy", np.zeros(stored_shape))
    assert infer_image_shape(tmp_path / "a.npz") == infer_image_shape(tmp_path / "a.npy") == expected_shape


def test_image_files_must_have_one_size(tmp_path):
    Image.new("L", (5, 6)).save(tmp_path / "a.png")
    Image.new("RGB", (5, 6)).save(tmp_path / "b.png")
    assert (infer_image_shape(tmp_path / "a.png"), infer_image_shape(tmp_path)) == ((1, 6, 5), (3, 6, 5))
    Image.new("RGB", (7, 7)).save(tmp_path / "c.png")
    with raises_error("mixed_image_sizes"):
        infer_image_shape(tmp_path)
    (tmp_path / "labels.csv").write_text("file,label\nc.png,cat\n")
    assert infer_image_shape(tmp_path) == (3, 7, 7)
