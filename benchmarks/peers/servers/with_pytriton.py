"""Triton's Python backend, with dynamic batching and a model instance for each core."""

import os
import sys
from typing import Any

import numpy as np
from inference import load_model
from pytriton.decorators import batch
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

if __name__ == "__main__":
    compute_logits = load_model(sys.argv[1])
    grpc_port, http_port = map(int, sys.argv[2:])

    def infer_logits(images: Any) -> dict[str, Any]:
        return {"logits": compute_logits(images)}

    addresses = {
        "grpc_address": "127.0.0.1",
        "grpc_port": grpc_port,
        "http_address": "127.0.0.1",
        "http_port": http_port,
    }
    with Triton(config=TritonConfig(**addresses, allow_metrics=False)) as triton:
        triton.bind(
            model_name="tiny",
            infer_func=[batch(infer_logits) for _ in os.sched_getaffinity(0)],
            inputs=[Tensor(name="images", dtype=np.float32, shape=(3, 32, 32))],
            outputs=[Tensor(name="logits", dtype=np.float32, shape=(10,))],
            config=ModelConfig(max_batch_size=64),
            strict=False,
        )
        triton.serve()
