"""Runs attacks on torch modules in this process, with no server."""

from dataclasses import replace

import numpy as np
import torch

from attack_client import run_attack
from attack_client.remote.backends.external import ExternalConnection
from attack_client.remote.backends.pytorch import TorchBackend
from attack_client.remote.gateway import Gateway
from tests.support import toys

NAN_MARKER = 0.125


class LinearModule(torch.nn.Module):
    """The toy linear model. `gradient_bias` is added to the logits of gradient queries, as reduced precision would."""

    def __init__(self, weights=None, gradient_bias=0.0):
        super().__init__()
        self.register_buffer("weights", torch.from_numpy(toys.make_weights() if weights is None else weights).double())
        self.register_buffer("gradient_bias", torch.tensor(gradient_bias))

    def forward(self, images):
        logits = ((images.flatten(1).double() - 0.5) @ self.weights).float()  # The same for every batch size.
        return logits + self.gradient_bias if images.requires_grad else logits


class ConstantModule(LinearModule):
    def forward(self, images):
        return 1e-12 * super().forward(images) + torch.tensor([5.0, 1, 0, -1])


class RoundingModule(LinearModule):
    """Rounds its input to 8 bits, so its gradient is zero."""

    def forward(self, images):
        return super().forward((images * 255).round() / 255)


class NoisyModule(LinearModule):
    def forward(self, images):
        return super().forward(images + 0.02 * torch.randn_like(images))


class NanWhenMarkedModule(LinearModule):
    def forward(self, images):
        return super().forward(images).masked_fill(images[:, 0, 0, :1] == NAN_MARKER, torch.nan)


class UnreachableClassModule(LinearModule):
    """Never predicts class 3."""

    def forward(self, images):
        return super().forward(images) + torch.tensor([0.0, 0, 0, -1000])


def make_surrogate_weights(classes=4):
    """Return the toy linear model's weights with a random perturbation."""
    return toys.make_weights(classes) + toys.make_weights(classes, seed=7) / 4


def open_modules(backend_class=TorchBackend, **modules):
    """Return a gateway that serves each module under its keyword."""
    return Gateway(ExternalConnection("torch", lambda name: backend_class(name, modules[name], toys.SHAPE)))


def create_restricted_backend(access):
    """Return a backend class that rejects every query of the model "victim" that needs more than `access`."""

    class RestrictedBackend(TorchBackend):
        def __init__(self, name, module, shape):
            super().__init__(name, module, shape)
            if name == "victim":
                self.metadata = replace(self.metadata, access=access)

        def start_batch(self, batch, blocking):
            assert self.metadata.access.is_at_least(batch.spec.access)
            return super().start_batch(batch, blocking)

    return RestrictedBackend


def attack_images(gateway, name, images, output_directory, labels=None, *, model="victim", targets=None, **options):
    """Return the rows and the examples, in the order of `images`. The default `labels` are the linear model's."""
    arrays = {"images": images, "labels": toys.compute_logits(images).argmax(axis=1) if labels is None else labels}
    if targets is not None:
        arrays["targets"] = targets
    data_path = output_directory.with_suffix(".npz")
    np.savez(data_path, **arrays)
    rows = run_attack(gateway, name, model=model, data=data_path, out=output_directory, **options)
    return restore_stored_order(rows, np.load(output_directory / "examples.npy"))


def restore_stored_order(rows, examples):
    """Undo the interleaving that a run applies to images whose labels are grouped by class."""
    if any(row["source_index"] is None for row in rows):  # The run is incomplete.
        return rows, examples
    order = np.argsort([row["source_index"] for row in rows])
    return [rows[index] for index in order], examples[order]
