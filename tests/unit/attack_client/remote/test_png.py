"""The PNG encoder, against Pillow's decoder."""

from io import BytesIO

import numpy as np
from PIL import Image

from attack_client.remote.backends.http.png import encode_png
from tests.support.http_servers import decode_png


def test_images_of_any_shape_decode_to_their_nearest_levels():
    rng = np.random.default_rng(0)
    for _ in range(100):
        levels = rng.integers(0, 256, (rng.choice([1, 3]), *rng.integers(1, 40, 2)), np.uint8)
        image = ((levels + rng.uniform(-0.49, 0.49, levels.shape)) / 255).clip(0, 1).astype(np.float32)
        content = encode_png(np.asfortranarray(image) if rng.random() < 0.5 else image)
        Image.open(BytesIO(content)).verify()  # It checks every chunk's checksum.
        np.testing.assert_array_equal(decode_png(content), levels / np.float32(255))
