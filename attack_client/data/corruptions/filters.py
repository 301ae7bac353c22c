"""The corruptions as functions of a C×H×W image in [0,1], a random generator and the parameters of one severity.

A result may exceed [0,1].
"""

from io import BytesIO

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

from zoogate.arrays import Floats, to_unit_range

_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def add_gaussian_noise(image: Floats, rng: Generator, deviation: float) -> Floats:
    return image + deviation * rng.standard_normal(image.shape, np.float32)


def add_shot_noise(image: Floats, rng: Generator, photon_count: float) -> Floats:
    """Draw each value from a Poisson distribution, whose mean for white is `photon_count`."""
    return (rng.poisson(image * photon_count) / photon_count).astype(np.float32)


def add_impulse_noise(image: Floats, rng: Generator, fraction: float) -> Floats:
    """Set a `fraction` of the values to 0 or 1, with equal probability."""
    draws = rng.random(image.shape, np.float32)
    return np.where(draws < fraction, draws < fraction / 2, image)


def apply_defocus_blur(image: Floats, rng: Generator, radius: float, antialias_sigma: float) -> Floats:
    """Convolve with a disk of `radius` pixels, whose edge is smoothed by a Gaussian."""
    antialias_radius = 1 if radius <= 8 else 2
    offsets = np.arange(-int(radius) - antialias_radius, int(radius) + antialias_radius + 1)
    disk = (np.hypot(offsets[:, None], offsets) <= radius).astype(np.float64)
    kernel = ndimage.gaussian_filter(disk / disk.sum(), antialias_sigma, mode="constant", radius=antialias_radius)
    blurred: Floats = ndimage.convolve(image, kernel[None], mode="mirror")
    return blurred


def apply_glass_blur(image: Floats, rng: Generator, sigma: float, max_offset: int, iteration_count: int) -> Floats:
    """Blur by `sigma`, replace each pixel by a random one within `max_offset`, and blur again.

    The replacement is repeated `iteration_count` times.
    """
    _, height, width = image.shape
    image = ndimage.gaussian_filter(image, (0, sigma, sigma), mode="nearest")
    for _ in range(iteration_count):
        rows, columns = np.indices((height, width)) + rng.integers(-max_offset, max_offset, (2, height, width))
        image = image[:, rows.clip(0, height - 1), columns.clip(0, width - 1)]
    blurred: Floats = ndimage.gaussian_filter(image, (0, sigma, sigma), mode="nearest")
    return blurred


def apply_motion_blur(image: Floats, rng: Generator, radius: int, sigma: float) -> Floats:
    """Blur over 2 × `radius` + 1 pixels, weighted by a Gaussian of `sigma`, at a random angle within ±45°."""
    return _blur_along_line(image, radius, sigma, rng.uniform(-45, 45))


def apply_zoom_blur(image: Floats, rng: Generator, max_zoom: float, zoom_count: int) -> Floats:
    """Average the image and `zoom_count` magnifications of it, from 1 to `max_zoom`."""
    zoomed_images = (_magnify_center(image, zoom) for zoom in np.linspace(1, max_zoom, zoom_count))
    return sum(zoomed_images, image) / np.float32(zoom_count + 1)


def add_snow(
    image: Floats,
    rng: Generator,
    mean: float,
    deviation: float,
    flake_size: float,
    threshold: float,
    radius: int,
    sigma: float,
    image_weight: float,
) -> Floats:
    """Return `image` blended with a whitened copy, with `image_weight` on the original, plus two layers of flakes.

    The flakes are normal noise of `mean` and `deviation`, magnified by `flake_size`, set to 0 below `threshold`, and
    motion-blurred with `radius` and `sigma` within 45° of the vertical.
    """
    noise = _magnify_center(rng.normal(mean, deviation, (1, *image.shape[1:])).astype(np.float32), flake_size)
    flakes = _blur_along_line(noise.clip(0, 1) * (noise >= threshold), radius, sigma, rng.uniform(-135, -45))
    luminance = np.tensordot(_LUMINANCE_WEIGHTS, image, 1) if len(image) == 3 else image
    whitened: Floats = image_weight * image + (1 - image_weight) * np.maximum(image, 1.5 * luminance + 0.5)
    return whitened + flakes + flakes[:, ::-1, ::-1]


def add_fog(image: Floats, rng: Generator, density: float, decay: float) -> Floats:
    """Add `density` times a random fractal in [0,1], and rescale so that no value exceeds the image's maximum.

    A larger `decay` gives smoother fog.
    """
    _, height, width = image.shape
    fog = _generate_plasma(rng, 1 << max(height - 1, width - 1, 1).bit_length(), decay)[:height, :width]
    peak = float(image.max())
    return (image + density * fog) * np.float32(peak / (peak + density))


def raise_brightness(image: Floats, rng: Generator, increase: float) -> Floats:
    """Add `increase` to the value in HSV, which keeps hue and saturation."""
    value = image.max(axis=0)
    brightened: Floats = np.divide(image, value, out=np.ones_like(image), where=value > 0)
    brightened *= np.minimum(value + increase, 1)
    return brightened


def reduce_contrast(image: Floats, rng: Generator, factor: float) -> Floats:
    """Scale each channel's deviation from its mean by `factor`."""
    means: Floats = image.mean(axis=(1, 2), keepdims=True)
    return means + factor * (image - means)


def apply_elastic_transform(image: Floats, rng: Generator, amplitude: float, sigma: float, jitter: float) -> Floats:
    """Displace pixels by a random affine map, and by noise in ±`amplitude` that is smoothed by a Gaussian of `sigma`.

    The map moves three corners of a central square by up to `jitter`. All three are fractions of the shorter side.
    """
    size = image.shape[1:]
    side = min(size)
    noise = ndimage.gaussian_filter(rng.uniform(-1, 1, (2, *size)), (0, sigma * side, sigma * side), truncate=3)
    coordinates = np.indices(size) + amplitude * side * noise
    corners = np.array(size) // 2 + max(side // 3, 1) * np.array([[1, 1], [1, -1], [-1, -1]])
    moved_corners = corners + rng.uniform(-jitter * side, jitter * side, corners.shape)
    affine_map = np.linalg.solve(np.column_stack([moved_corners, np.ones(3)]), corners)
    coordinates = np.tensordot(affine_map[:2].T, coordinates, 1) + affine_map[2, :, None, None]
    return np.stack([ndimage.map_coordinates(channel, coordinates, order=1, mode="reflect") for channel in image])


def pixelate_image(image: Floats, rng: Generator, scale: float) -> Floats:
    """Shrink each side to the fraction `scale` with a box filter, and enlarge it again."""
    original = _convert_to_pillow(image)
    width, height = original.size
    downsampled = original.resize((max(int(width * scale), 1), max(int(height * scale), 1)), Image.Resampling.BOX)
    return _convert_from_pillow(downsampled.resize(original.size, Image.Resampling.BOX))


def compress_as_jpeg(image: Floats, rng: Generator, quality: int) -> Floats:
    """Return `image` after JPEG compression at `quality`, from 1 to 100. `rng` is unused."""
    file = BytesIO()
    _convert_to_pillow(image).save(file, "JPEG", quality=quality)
    return _convert_from_pillow(Image.open(file))


def _convert_to_pillow(image: Floats) -> Image.Image:
    """Return a C×H×W image in [0,1], with 1 or 3 channels, as an 8-bit PIL image."""
    levels = np.rint(image * 255).astype(np.uint8)
    return Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0))


def _convert_from_pillow(image: Image.Image) -> Floats:
    """Return an 8-bit PIL image as C×H×W floats in [0,1]."""
    return to_unit_range(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))


def _blur_along_line(image: Floats, radius: int, sigma: float, degrees: float) -> Floats:
    """Average 2 × `radius` + 1 pixels in one direction, with the weights of half a Gaussian. Edges are repeated."""
    _, height, width = image.shape
    length = 2 * radius
    distances = np.arange(length + 1)
    weights = np.exp(-0.5 * (distances / sigma) ** 2)
    direction = np.sin(np.radians(degrees)), np.cos(np.radians(degrees))
    origins = length + np.rint(np.outer(distances, direction)).astype(int)
    padded = np.pad(image, ((0, 0), (length, length), (length, length)), mode="edge")
    blurred = np.zeros_like(image)
    for (top, left), weight in zip(origins, (weights / weights.sum()).tolist(), strict=True):
        blurred += weight * padded[:, top : top + height, left : left + width]
    return blurred


def _magnify_center(image: Floats, zoom: float) -> Floats:
    """Magnify by `zoom` about the center, with bilinear interpolation, and keep the size."""

    def build_weights(side: int) -> Floats:
        """Return the `side`×`side` matrix that magnifies one axis by linear interpolation."""
        indices, center = np.arange(side, dtype=np.float32), (side - 1) / 2
        positions = center + (indices - center) / float(zoom)
        weights: Floats = (1 - abs(positions[:, None] - indices)).clip(min=0)
        return weights

    magnified: Floats = build_weights(image.shape[1]) @ image @ build_weights(image.shape[2]).T
    return magnified


def _generate_plasma(rng: Generator, side: int, decay: float) -> Floats:
    """Return a periodic `side`×`side` diamond-square fractal in [0,1]. `side` is a power of two.

    The noise amplitude is divided by `decay`² at each finer level.
    """
    heights, amplitude = np.zeros((1, 1)), 1.0
    while len(heights) < side:
        center_noise, row_noise, column_noise = rng.uniform(-amplitude, amplitude, (3, *heights.shape))
        row_sums, column_sums = heights + np.roll(heights, -1, 1), heights + np.roll(heights, -1, 0)
        centers = (row_sums + np.roll(row_sums, -1, 0)) / 4 + center_noise
        refined = np.empty((2 * len(heights),) * 2)
        refined[::2, ::2], refined[1::2, 1::2] = heights, centers
        refined[::2, 1::2] = (row_sums + centers + np.roll(centers, 1, 0)) / 4 + row_noise
        refined[1::2, ::2] = (column_sums + centers + np.roll(centers, 1, 1)) / 4 + column_noise
        heights, amplitude = refined, amplitude / decay**2
    plasma: Floats = ((heights - heights.min()) / np.ptp(heights)).astype(np.float32)
    return plasma
