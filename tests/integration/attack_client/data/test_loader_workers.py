import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from attack_client.data.memory import open_memory_source
from zoogate.model_card import ModelCard


class WorkerIdDataset(Dataset):
    """Each image's value is its index, and its label is the worker that read it."""

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.full((1, 4, 4), index / 8), get_worker_info().id


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_shuffled_loader_is_read_by_its_workers_in_dataset_order():
    loader = DataLoader(WorkerIdDataset(), 2, shuffle=True, num_workers=2, multiprocessing_context="fork")
    dataset = open_memory_source(loader).create_dataset(ModelCard((1, 4, 4), 2))
    assert np.array_equal([dataset.read_image(sample).max() for sample in range(6)], np.arange(6) / 8)
    assert dataset.labels.tolist() == [0, 0, 1, 1, 0, 0]
