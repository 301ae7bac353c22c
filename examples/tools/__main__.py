"""`python -m examples.tools TOOL MODEL DATA.npz EPS OUT.npy` runs a tool at L∞ EPS, and saves its best examples."""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

from attack_client import BudgetSpent, connect
from attack_client.data import open_dataset
from zoogate.settings import parse_number


def main(tool: str, model_name: str, data_path: str, eps: str, output_path: str) -> None:
    run_attack = import_module(f"examples.tools.with_{tool}").run_attack
    with connect() as gateway:
        model = gateway.model(model_name)
        card = model.description.card
        dataset = open_dataset(Path(data_path), card)
        images = torch.from_numpy(np.stack([dataset.read_image(index) for index in range(len(dataset))]))
        labels = torch.tensor(dataset.labels)
        module = model.tagged(tool).as_torch(images, labels, norm="linf")
        try:
            run_attack(module, images, labels, parse_number(eps), model.description.access, card.classes)
        except BudgetSpent:
            print("The budget is spent. The adversarial examples found so far are saved.")
        np.save(output_path, module.best.examples)
        print(f"Examples for {np.isfinite(module.best.distances).sum()} of {len(images)} images are in {output_path}.")


if __name__ == "__main__":
    if len(sys.argv) != 6:
        sys.exit(__doc__)
    main(*sys.argv[1:])
