import numpy as np
import pytest
from PIL import Image

from zoogate.model_card import ModelCard


@pytest.fixture
def card():
    return ModelCard((3, 8, 8), 4, ("dog", "sea lion", "cat", "ant"))


@pytest.fixture
def save_images(tmp_path):
    """Return a function that writes uniform 8×8 images under tmp_path. An image's pixel value is its argument index."""

    def save_images(*names):
        for index, name in enumerate(names):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full((8, 8, 3), index, np.uint8)).save(tmp_path / name)

    return save_images
