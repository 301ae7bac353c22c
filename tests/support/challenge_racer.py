"""A process that spends every image's budget as fast as it can. It imports only gRPC, and so starts quickly.

Usage: challenge_racer.py TOKEN SEED ENDPOINT... The first line of stdin has each 3×8×8 uint8 image in hexadecimal.
It prints a line for each response: the images that were in the request, and the samples that they named. After five
responses it waits for the end of stdin, so that a test can kill a server before the budgets are spent.
"""

import json
import random
import sys
import time

import grpc

from zoogate.v1 import gateway_pb2 as pb
from zoogate.v1.gateway_pb2_grpc import GatewayStub


def main():
    token, seed, *endpoints = sys.argv[1:]
    rng = random.Random(seed)
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 200)]
    stubs = [GatewayStub(grpc.insecure_channel(endpoint, options)) for endpoint in endpoints]
    print("ready", flush=True)
    images = list(map(bytes.fromhex, sys.stdin.readline().split()))
    response_count = 0
    open_samples = list(range(len(images)))
    while open_samples:
        contents = rng.choices(open_samples, k=rng.randint(1, 3))
        named = [rng.choice(open_samples) if rng.random() < 0.2 else sample for sample in contents]
        query = pb.Query(model="linear", request_id=f"{seed}-{rng.random()}", samples=named)
        query.images.dtype = pb.Tensor.DTYPE_UINT8
        query.images.shape[:] = len(contents), 3, 8, 8
        query.images.data = b"".join(images[sample] for sample in contents)
        if send_until_answered(stubs, query, token, rng):
            print(json.dumps([contents, named]), flush=True)
            response_count += 1
            if response_count == 5:
                sys.stdin.read()
        elif contents == named == named[:1]:
            open_samples.remove(named[0])


def send_until_answered(stubs, query, token, rng):
    """Return True for a response, and False for a spent budget. Other failures are retried under the same id."""
    while True:
        try:
            rng.choice(stubs).Labels(query, metadata=[("authorization", f"Bearer {token}")])
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                return False
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
            time.sleep(0.01)
        else:
            return True


if __name__ == "__main__":
    main()
