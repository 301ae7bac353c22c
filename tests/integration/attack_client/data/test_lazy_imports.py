import subprocess
import sys

from PIL import Image

SCRIPT = """
import pathlib, sys
from attack_client.data import open_dataset
from zoogate.model_card import ModelCard
dataset = open_dataset(pathlib.Path(sys.argv[1]), ModelCard((3, 4, 4), 1000))
print(dataset.labels, dataset.read_image(0).shape, {"torch", "timm", "torchvision", "pillow_heif"} & set(sys.modules))
"""


def test_synset_directories_are_read_without_importing_torch(tmp_path):
    (tmp_path / "n01443537").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "n01443537/a.png")
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], text=True)
    assert output.strip() == "[1] (3, 4, 4) set()"
