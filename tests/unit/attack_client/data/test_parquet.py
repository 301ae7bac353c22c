import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from attack_client.data import infer_image_shape, open_dataset
from attack_client.data.parquet import shards
from tests.support.input_errors import raises_error
from zoogate.model_card import Framing, ModelCard

NAMES = ["ant", "cat", "dog", "sea_lion"]  # The model has them as 3, 2, 0 and 1.


def encode_image(value):
    stream = io.BytesIO()
    Image.new("RGB", (8, 8), (value,) * 3).save(stream, "PNG")
    return stream.getvalue()


def write_shard(path, values, labels=None, names=NAMES, label_column="label", **columns):
    """Write uniform images of the pixel `values`, with the schema and metadata that `datasets` writes."""
    labels = [value % 4 for value in values] if labels is None else labels
    images = [{"bytes": encode_image(value), "path": None} for value in values]
    image_array = pa.array(images, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    features = {"img": {"_type": "Image"}, label_column: {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"img": image_array, label_column: labels} | columns, metadata=metadata)
    pq.write_table(table, path, row_group_size=2)
    return path


def read_values(dataset, samples=None):
    return [round(dataset.read_image(sample).max() * 255) for sample in samples or range(len(dataset))]


@pytest.mark.parametrize("max_cached_bytes", [0, 2**20])
@pytest.mark.parametrize(
    "pattern",
    ["data/{split}-{index:05}-of-00011-9f3a.parquet", "default/{split}/{index}.parquet", "{split}_{index}.PARQUET"],
)
def test_test_shards_are_read_in_order_with_labels_mapped_by_name(
    pattern, max_cached_bytes, card, tmp_path, monkeypatch
):
    monkeypatch.setattr(shards, "MAX_CACHED_GROUP_BYTES", max_cached_bytes)
    for index in range(11):
        write_shard(tmp_path / pattern.format(split="test", index=index), range(3 * index, 3 * index + 3))
    for split in ("train", "validation"):
        write_shard(tmp_path / pattern.format(split=split, index=0), [200])
    Image.new("RGB", (8, 8)).save(tmp_path / "illustration.png")
    dataset = open_dataset(tmp_path, card)
    samples = np.random.default_rng(0).permutation(33).tolist()
    assert read_values(dataset, samples) == samples
    assert infer_image_shape(tmp_path) == (3, 8, 8)
    assert dataset.labels.tolist() == ([3, 2, 0, 1] * 9)[:33]


def test_validation_split_replaces_a_test_split_with_hidden_labels(card, tmp_path):
    test_path = write_shard(tmp_path / "test.parquet", [1, 2], [-1, -1])
    write_shard(tmp_path / "val.parquet", [5])
    assert read_values(open_dataset(tmp_path, card)) == [5]
    assert open_dataset(test_path, card).labels is None


@pytest.mark.parametrize(
    ("options", "expected_labels"),
    [
        ({"label_column": "fine_label", "coarse_label": [0, 0]}, [2, 0]),
        ({"label_column": "species"}, [2, 0]),
        ({"names": None}, [1, 2]),
        ({"names": None, "labels": ["ant", "Sea Lion"]}, [3, 1]),
        ({"names": None, "img": [encode_image(1), encode_image(2)]}, [1, 2]),
    ],
)
def test_columns_are_recognized(options, expected_labels, card, tmp_path):
    dataset = open_dataset(write_shard(tmp_path / "a.parquet", [1, 2], **options), card)
    assert (read_values(dataset), dataset.labels.tolist()) == ([1, 2], expected_labels)


def test_embedded_image_is_preprocessed_as_its_file_is(tmp_path):
    card = ModelCard((3, 8, 8), 4, framing=Framing(crop_fraction=0.8))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)).save(tmp_path / "a.jpg")
    path = write_shard(tmp_path / "a.parquet", [0], img=[{"bytes": (tmp_path / "a.jpg").read_bytes(), "path": "a.jpg"}])
    assert np.array_equal(open_dataset(path, card).read_image(0), open_dataset(tmp_path / "a.jpg", card).read_image(0))


def test_image_directory_with_a_metadata_table_is_read_as_images(card, save_images, tmp_path):
    save_images("a.png", "b.png")
    pq.write_table(pa.table({"width": [8, 8, 8]}), tmp_path / "metadata.parquet")
    assert open_dataset(tmp_path, card).files == ("a.png", "b.png")


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"test-00000-of-00002.parquet": {}}, "missing_shards"),
        ({"small/test.parquet": {}, "large/test.parquet": {}}, "ambiguous_dataset"),
        ({"test-0.parquet": {}, "test-1.parquet": {"names": NAMES[::-1]}}, "inconsistent_shards"),
        ({"a.parquet": {"labels": [0, None]}}, "class_out_of_range"),
        ({"a.parquet": {"labels": [[0], [1, 2]]}}, "invalid_labels"),
        ({"a.parquet": {"names": None, "label_column": "digit"}}, "ambiguous_labels"),
        ({"a.parquet": {"img": [{"bytes": None, "path": "a.png"}] * 2}}, "image_not_embedded"),
        ({"a.parquet": {"img": [b"text", b"text"]}}, "unsupported_image_format"),
        ({"a.parquet": {"img": ["a.png", "b.png"]}}, "images_not_found"),
        ({"a.parquet": b"version https://git-lfs.github.com/spec/v1\n"}, "lfs_pointer"),
        ({"a.parquet": b"PAR1 truncated"}, "corrupt_parquet"),
        ({"a.parquet": b""}, "corrupt_parquet"),
    ],
)
def test_invalid_files_are_rejected(files, code, card, tmp_path):
    for name, content in files.items():
        if isinstance(content, bytes):
            (tmp_path / name).write_bytes(content)
        else:
            write_shard(tmp_path / name, [1, 2], **content)
    with raises_error(code):
        open_dataset(tmp_path, card)
