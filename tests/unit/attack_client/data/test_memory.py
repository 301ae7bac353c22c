import io
import itertools
import tracemalloc
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from attack_client.data import open_dataset
from attack_client.data.memory import buffer, open_memory_source
from attack_client.data.ordering import order_samples
from tests.support.input_errors import raises_error
from zoogate.model_card import Framing, ModelCard

CARD = ModelCard((3, 6, 5), 4)
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 5, 3), np.uint8)
LABELS = np.array([0, 1, 2, 3, 3, 1, 0, 2, 1, 3, 2, 0])
IMAGES = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
PAIRS = TensorDataset(IMAGES, torch.from_numpy(LABELS))
PIL_PAIRS = [(Image.fromarray(pixels), int(label)) for pixels, label in zip(PIXELS, LABELS, strict=True)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(PAIRS)


def encode_png(image):
    stream = io.BytesIO()
    image.save(stream, "PNG")
    return stream.getvalue()


def read_images(dataset):
    return np.stack([dataset.read_image(sample) for sample in range(len(dataset))])


SOURCES = {
    "tensors": lambda: (IMAGES.clone().requires_grad_(), torch.from_numpy(LABELS)),
    "uint8 channels last": lambda: (PIXELS, LABELS.tolist()),
    "one-hot": lambda: (IMAGES.double(), torch.eye(4)[LABELS]),
    "list of tensors": lambda: (list(IMAGES), list(torch.from_numpy(LABELS))),
    "map-style": lambda: (PAIRS,),
    "one-hot items": lambda: (TensorDataset(IMAGES, torch.eye(4)[LABELS]),),
    "iterable": lambda: (Stream(),),
    "PIL": lambda: (PIL_PAIRS,),
    "dicts": lambda: ([{"img": image, "coarse_label": 0, "fine_label": label} for image, label in PIL_PAIRS],),
    "encoded": lambda: ([{"image": {"bytes": encode_png(image)}, "label": label} for image, label in PIL_PAIRS],),
    "loader": lambda: (DataLoader(PAIRS, 5),),
    "shuffled loader": lambda: (DataLoader(PAIRS, 5, shuffle=True, drop_last=True),),
    "unbatched loader": lambda: (DataLoader(PAIRS, None, shuffle=True),),
    "stream loader": lambda: (DataLoader(Stream(), 5),),
    "dict loader": lambda: (DataLoader([{"pixel_values": image, "labels": label} for image, label in PAIRS], 5),),
    "uncollated loader": lambda: (DataLoader(PIL_PAIRS, 2, collate_fn=list),),
    "column loader": lambda: (DataLoader(PIL_PAIRS, 2, collate_fn=lambda batch: tuple(zip(*batch, strict=True))),),
    "generator of batches": lambda: (iter(DataLoader(PAIRS, 5)),),
}


@pytest.mark.parametrize("prefetch_bytes", [0, 2**20])
@pytest.mark.parametrize("name", SOURCES)
def test_every_container_gives_the_same_samples_and_digest(name, prefetch_bytes, monkeypatch, tmp_path):
    monkeypatch.setattr(buffer, "MAX_PREFETCH_BYTES", prefetch_bytes)
    source = open_memory_source(*SOURCES[name]())
    dataset = source.create_dataset(CARD)
    assert source.infer_image_shape() == CARD.shape
    assert np.array_equal(read_images(dataset), IMAGES)
    assert np.array_equal(dataset.labels, LABELS)
    np.savez(tmp_path / "data.npz", images=PIXELS, labels=LABELS)
    assert dataset.compute_digest() == open_dataset(tmp_path / "data.npz", CARD).compute_digest()


def test_digest_depends_on_pixels_labels_and_order():
    changed_images = IMAGES.clone()
    changed_images[11, 2, 5, 4] += 1e-6
    variants = [(IMAGES, LABELS), (changed_images, LABELS), (IMAGES, LABELS[::-1]), (PIXELS[::-1], LABELS), (IMAGES,)]
    datasets = [open_memory_source(*variant).create_dataset(CARD) for variant in variants]
    assert len({dataset.compute_digest() for dataset in datasets}) == len(variants)
    assert datasets[0].compute_digest(11) == datasets[1].compute_digest(11)


def test_loader_keeps_its_sampler_and_collate_function():
    def invert_batch(batch):
        images, labels = torch.utils.data.default_collate(batch)
        return 1 - images, labels

    for sampler, expected_indices in [([7, 2, 9], [7, 2, 9]), (SubsetRandomSampler([7, 2, 9]), [2, 7, 9])]:
        dataset = open_memory_source(DataLoader(PAIRS, 2, sampler=sampler, collate_fn=invert_batch)).create_dataset(
            CARD
        )
        assert np.array_equal(read_images(dataset), 1 - IMAGES[expected_indices])


@pytest.mark.parametrize("images", [IMAGES, IMAGES.double(), IMAGES.permute(0, 2, 3, 1).numpy(), IMAGES[:, 0]])
def test_examples_return_in_input_order_and_layout(images):
    source = open_memory_source(images, np.sort(LABELS))
    dataset = order_samples(source.create_dataset(ModelCard(source.infer_image_shape(), 4)))
    assert not np.array_equal(dataset.source_indices, np.arange(12))
    restored = source.restore_examples(read_images(dataset), dataset.source_indices)
    assert (type(restored), restored.dtype) == (type(images), images.dtype)
    assert np.array_equal(restored, images)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_examples_of_narrow_floats_are_not_rounded(dtype):
    source = open_memory_source(IMAGES.to(dtype))
    assert np.array_equal(read_images(source.create_dataset(CARD)), IMAGES.to(dtype).float())
    assert torch.equal(source.restore_examples(IMAGES.numpy(), np.arange(12)), IMAGES)


def test_pil_images_are_preprocessed_as_files_are(tmp_path):
    card = ModelCard((3, 4, 4), 4, framing=Framing(crop_fraction=0.8))
    images = [PIL_PAIRS[0][0], PIL_PAIRS[1][0].convert("L").resize((9, 7)), PIL_PAIRS[2][0].convert("P")]
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    dataset = open_memory_source(images).create_dataset(card)
    assert np.array_equal(read_images(dataset), read_images(open_dataset(tmp_path, card)))


def test_class_label_names_are_mapped_only_to_a_model_that_has_names():
    class HubDataset(list):
        features = MappingProxyType({"image": None, "label": SimpleNamespace(names=["d", "c", "b", "a"])})

    source = open_memory_source(HubDataset({"image": image, "label": label} for image, label in PIL_PAIRS))
    assert np.array_equal(source.create_dataset(ModelCard(CARD.shape, 4, tuple("abcd"))).labels, 3 - LABELS)
    assert np.array_equal(source.create_dataset(CARD).labels, LABELS)


def test_random_transform_is_drawn_once(monkeypatch):
    class NoisyDataset(TensorDataset):
        def __getitem__(self, index):
            return torch.rand(CARD.shape), 1

    monkeypatch.setattr(buffer, "MAX_PREFETCH_BYTES", 0)
    dataset = open_memory_source(NoisyDataset(IMAGES)).create_dataset(CARD)
    assert np.array_equal(read_images(dataset), read_images(dataset))


def test_stream_is_not_kept_in_memory():
    tracemalloc.start()
    source = open_memory_source(((np.full((3, 128, 128), 0.5, np.float32), 1) for _ in itertools.count()), limit=100)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10 * 3 * 128 * 128 * 4
    assert len(source.create_dataset(CARD)) == 100


def test_infinite_stream_is_rejected(monkeypatch):
    monkeypatch.setattr(buffer, "MAX_STREAM_BYTES", 10_000)
    with raises_error("stream_too_large"):
        open_memory_source(itertools.cycle(PIL_PAIRS))


@pytest.mark.parametrize("use_loader", [False, True])
def test_limited_image_folder_decodes_few_images_and_maps_class_names(use_loader, card, save_images, tmp_path):
    from torchvision.datasets import ImageFolder

    save_images(*[f"{name}/{index:03}.png" for name in ("cat", "dog") for index in range(100)])
    decoded_images = []
    image_folder = ImageFolder(tmp_path, lambda image: decoded_images.append(image) or np.array(image))
    data = DataLoader(image_folder, 16, shuffle=True) if use_loader else image_folder
    dataset = order_samples(open_memory_source(data, limit=4).create_dataset(card))
    assert dataset.labels[:4].tolist() == [2, 0, 2, 0]
    assert [round(dataset.read_image(sample).max() * 255) for sample in range(4)] == [0, 100, 1, 101]
    assert len(decoded_images) < 40


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (((IMAGES - 0.5) / 0.25, LABELS), "pixels_out_of_range"),
        ((torch.cat([IMAGES, IMAGES[:1] * 255]),), "pixels_out_of_range"),
        ((DataLoader(TensorDataset(IMAGES - 0.5), 4),), "pixels_out_of_range"),
        ((IMAGES * torch.nan,), "nan_pixels"),
        (([pixels % 2 for pixels in PIXELS],), "ambiguous_pixel_scale"),
        ((IMAGES, LABELS[:5]), "label_count_mismatch"),
        ((list(IMAGES), LABELS[:5]), "label_count_mismatch"),
        (([(IMAGES, LABELS[:5])],), "label_count_mismatch"),
        ((IMAGES, torch.full((12, 4), 0.25)), "invalid_labels"),
        (([(IMAGES[0], [0.5, 0.5])],), "invalid_labels"),
        (([(IMAGES[0], 1), (IMAGES[1], None)],), "invalid_labels"),
        ((IMAGES, LABELS + 1), "class_out_of_range"),
        ((PAIRS, LABELS), "ambiguous_labels"),
        ((IMAGES.flatten(1), LABELS), "invalid_image_shape"),
        ((IMAGES[:0],), "invalid_image_shape"),
        ((["a.png"],), "invalid_image_shape"),
        (([IMAGES[0], IMAGES[1, :, :4]],), "mixed_image_sizes"),
        (([{"text": "a"}],), "images_not_found"),
        (([],), "images_not_found"),
        (({"test": PAIRS},), "unsupported_data_type"),
        ((None,), "unsupported_data_type"),
    ],
)
def test_invalid_input_is_rejected(arguments, code):
    with raises_error(code):
        source = open_memory_source(*arguments)
        source.create_dataset(ModelCard(source.infer_image_shape(), 4))
