"""The in-process baselines of the table `gpu`, for one model: `python -m benchmarks.peers.on_gpu MODEL DEVICE BATCH`.

MODEL is a name of `benchmarks.networks`, or the ONNX file of a CIFAR ResNet. Each input line is a JSON list of a
method of `Baselines` and its arguments. Each output line is a JSON object with `result` or `error`.
"""

import json
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.networks import IMAGE_SIZES, CifarResNet, build_network, generate_images
from benchmarks.peers.plain_pgd import EPS, STEPS, run_pgd, update_points


class HalfPrecision(nn.Module):
    """A float16, channels-last copy of `model`, with float32 inputs and outputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = convert_to_channels_last(model).half()

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images.half())
        return logits.float()


def convert_to_channels_last(model: nn.Module) -> nn.Module:
    """Return a copy of `model` with its weights in the channels-last memory format."""
    return deepcopy(model).to(memory_format=torch.channels_last)


class Baselines:
    def __init__(self, model_name: str, device: str, batch_size: int) -> None:
        """Load the model and a batch of generated images onto `device`. For CUDA, also compile a float16 model."""
        torch.backends.cudnn.benchmark = True
        self.device = device
        self.model = build_network(model_name) if model_name in IMAGE_SIZES else CifarResNet(Path(model_name))
        self.model.to(device)
        self.images = generate_images(batch_size, IMAGE_SIZES.get(model_name, 32), seed=1).to(device) / 255
        self.labels = torch.zeros(batch_size, dtype=torch.long, device=device)  # Speed does not depend on them.
        self.compiled_model: Callable[[Tensor], Tensor] = self.model
        self.compiled_update = update_points
        if device == "cuda":  # On a CPU, compilation and float16 convolutions take minutes.
            self.compiled_model = torch.compile(HalfPrecision(self.model), dynamic=False)
            self.compiled_update = torch.compile(update_points, dynamic=False)

    def import_libraries(self) -> None:
        """Import the attack libraries, so that no timing includes that."""
        import pyautoattack  # noqa: F401
        import torchattacks  # noqa: F401

    def measure_torchattacks(self, seconds: float) -> float:
        """Return the gradients per second of torchattacks' PGD, measured for at least `seconds`."""
        import torchattacks

        torchattacks.PGD(self.model, EPS, EPS / 4, steps=2)(self.images, self.labels)
        attack = torchattacks.PGD(self.model, EPS, EPS / 4, STEPS)
        return STEPS * self._measure_rate(partial(attack, self.images, self.labels), seconds)

    def measure_compiled(self, seconds: float) -> float:
        """Return the gradients per second of plain PGD, compiled in float16 on CUDA. The first call compiles it."""
        images = self.images.contiguous(memory_format=torch.channels_last)
        attack = partial(run_pgd, self.compiled_model, images, self.labels, self.compiled_update)
        attack()
        return STEPS * self._measure_rate(attack, seconds)

    def measure_forward(self, seconds: float) -> float:
        """Return images per second in strict float32, in the faster memory format."""
        channels_last = convert_to_channels_last(self.model), self.images.contiguous(memory_format=torch.channels_last)
        rates = []
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False), torch.inference_mode():
            for model, images in ((self.model, self.images), channels_last):
                model(images)
                rates.append(self._measure_rate(partial(model, images), seconds / 2))
        return max(rates)

    def run_autoattack(self, data_path: str, eps: float) -> tuple[float, int]:
        """Return the seconds of standard AutoAttack, with all images in one batch, and how many stay robust."""
        from pyautoattack import AutoAttack

        data = np.load(data_path)
        images = torch.from_numpy(data["images"]).permute(0, 3, 1, 2).contiguous().to(self.device) / 255
        labels = torch.from_numpy(data["labels"]).to(self.device)
        # The batch shrinks as images are broken, and cuDNN would autotune again for each new size.
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=True):
            run_pgd(self.model, images, labels)
            attack = AutoAttack(self.model, eps=eps, norm="Linf", seed=0, device=self.device)
            start_time = self._read_clock()
            _, predictions = attack.run_standard_evaluation(images, labels, batch_size=len(images))
            return self._read_clock() - start_time, int((predictions == labels).sum())

    def _measure_rate(self, process_batch: Callable[[], object], seconds: float) -> float:
        """Return images per second, over at least one batch and at least `seconds`."""
        start_time = self._read_clock()
        image_count = 0
        while not image_count or time.perf_counter() - start_time < seconds:
            process_batch()
            image_count += len(self.images)
            self._read_clock()  # Bounds the queue of kernels, and so the measurement's duration.
        return image_count / (self._read_clock() - start_time)

    def _read_clock(self) -> float:
        """Return `perf_counter()` once the device has finished its queued kernels."""
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def serve_requests(baselines: Baselines) -> None:
    """Call the method of `baselines` that each line of stdin names, and print its result or its traceback."""
    for method, *arguments in map(json.loads, sys.stdin):
        try:
            with redirect_stdout(sys.stderr):
                response = {"result": getattr(baselines, method)(*arguments)}
        except Exception:
            response = {"error": traceback.format_exc()}
        torch.cuda.empty_cache()  # The server and the other baselines share the device.
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    serve_requests(Baselines(sys.argv[1], sys.argv[2], int(sys.argv[3])))
