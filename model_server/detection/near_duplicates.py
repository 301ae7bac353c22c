"""Finds images that are near-duplicates of a caller's earlier ones, by fingerprint (Blacklight, Li et al. 2022)."""

from collections import OrderedDict
from functools import lru_cache
from threading import Lock

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from zoogate.arrays import Pixels, to_unit_range

Hashes = NDArray[np.uint64]

_QUANTIZATION_STEP = 50
_FINGERPRINT_SIZE = 50
_MAX_SMALL_IMAGE_VALUES = 3 * 64 * 64
_SLOT_COUNT = 2**22  # 32 MB, which holds the fingerprints of about 80,000 images.
_MAX_ACCEPTED_DIGESTS = 2**17  # About 20 MB.
_TAG_SHIFT = np.uint64(32)


class NearDuplicateDetector:
    """A fixed-size hash table of fingerprints, in which a new hash overwrites the old one in its slot."""

    def __init__(self, secret: bytes) -> None:
        """Start with an empty table of fingerprints. `secret` keys their hashes."""
        self._secret = secret
        self._lock = Lock()
        self._last_image_id = 0
        # Each slot holds the upper 32 bits of a hash (its tag), and the id of the last image that had that hash.
        self._slots = np.zeros(_SLOT_COUNT, np.uint64)
        self._accepted_digests: OrderedDict[bytes, None] = OrderedDict()  # In LRU order.

    def find_duplicate_rows(self, caller: str, images: Pixels) -> list[int]:
        """Record `images`, and return the indices of those that are near-duplicates of an earlier image of `caller`.

        A near-duplicate shares at least half of its fingerprint's hashes with one earlier image, which can be in this
        batch. An exact repeat of an unreported image is not reported, since it reveals nothing new about the model.
        """
        caller_key = blake3(caller.encode(), key=self._secret).digest()
        return [row for row, image in enumerate(images) if self._record_image(caller_key, to_unit_range(image))]

    def _record_image(self, caller_key: bytes, image: Pixels) -> bool:
        """Store the fingerprint of `image`, and return whether it is a near-duplicate.

        An accepted image's digest is remembered, so that its exact repeat is accepted too, and stores nothing.
        """
        digest = blake3(image.tobytes(), key=caller_key).digest(16)
        hashes = _compute_fingerprint(image, self._secret) ^ np.uint64(int.from_bytes(caller_key[:8]))
        slot_indices = hashes % np.uint64(_SLOT_COUNT)
        tags = hashes >> _TAG_SHIFT
        with self._lock:
            if digest in self._accepted_digests:
                self._accepted_digests.move_to_end(digest)
                return False
            slots = self._slots[slot_indices]
            matching_image_ids = slots[slots >> _TAG_SHIFT == tags].astype(np.uint32)
            is_duplicate = _has_repeated_value(matching_image_ids, min_count=(len(hashes) + 1) // 2)
            self._last_image_id = (self._last_image_id + 1) % 2**32
            self._slots[slot_indices] = tags << _TAG_SHIFT | np.uint64(self._last_image_id)
            if not is_duplicate:
                self._accepted_digests[digest] = None
                if len(self._accepted_digests) > _MAX_ACCEPTED_DIGESTS:
                    self._accepted_digests.popitem(last=False)
        return is_duplicate


def _has_repeated_value(values: NDArray[np.uint32], min_count: int) -> bool:
    """Return whether any value occurs at least `min_count` times in `values`."""
    if len(values) < min_count:
        return False
    sorted_values = np.sort(values)
    offset = min_count - 1
    return bool((sorted_values[offset:] == sorted_values[: len(values) - offset]).any())


def _compute_fingerprint(image: Pixels, secret: bytes) -> Hashes:
    """Return the largest `_FINGERPRINT_SIZE` hashes of the sliding windows over the salted, quantized pixels.

    `image` is C×H×W in [0,1]. Similar images share most of these hashes, which are in no particular order.
    """
    salt, weights = _derive_hash_parameters(image.size, secret)
    window_size, stride = (min(20, image.size), 1) if image.size <= _MAX_SMALL_IMAGE_VALUES else (50, 25)
    pixels = np.rint(image.transpose(1, 2, 0).ravel() * 255).astype(np.uint16)
    levels = (pixels + salt) % 255 // _QUANTIZATION_STEP + 1
    # Each position has a secret weight, so the weighted sum of a window is its hash.
    prefix_sums = np.zeros(image.size + 1, np.uint64)
    np.cumsum(levels * weights, out=prefix_sums[1:])
    hashes = (prefix_sums[window_size:] - prefix_sums[:-window_size])[::stride]
    if len(hashes) <= _FINGERPRINT_SIZE:
        return hashes
    return np.partition(hashes, -_FINGERPRINT_SIZE)[-_FINGERPRINT_SIZE:]


@lru_cache(maxsize=16)
def _derive_hash_parameters(value_count: int, secret: bytes) -> tuple[NDArray[np.uint16], Hashes]:
    """Return the salt and the weight for each of an image's `value_count` positions."""
    rng = np.random.default_rng([value_count, int.from_bytes(secret)])
    salt = rng.integers(255, size=value_count, dtype=np.uint16)
    weights = rng.integers(2**64, size=value_count, dtype=np.uint64)
    return salt, weights
