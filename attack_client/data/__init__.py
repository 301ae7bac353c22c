"""Reads images and labels from arrays, directories or a labels file, and preprocesses them for one model."""

from attack_client.data.dataset import Dataset
from attack_client.data.sources import infer_image_shape, open_dataset

__all__ = ["Dataset", "infer_image_shape", "open_dataset"]
