"""Eight client processes race for the same images' budgets on two replicas, one of which is killed."""

import json
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

from model_server.ledger.verification import verify_ledger
from tests.support import toys
from tests.support.challenges import add_challenge, create_challenge_key
from tests.support.deployment import Deployment

BUDGET = 130  # The first five responses of every process cannot exhaust an image.


@pytest.mark.both_databases
@pytest.mark.default_cases("sqlite")
def test_no_image_gets_more_than_its_budget(isolated_server):
    images = toys.make_images(4)
    levels = np.rint(images * 255).astype(np.uint8)
    key = create_challenge_key(isolated_server, add_challenge(isolated_server, images, queries=BUDGET))
    with ExitStack() as stack:
        replica = stack.enter_context(closing(Deployment(isolated_server.directory, isolated_server.home.ledger_url)))
        endpoints = [isolated_server.start().endpoint, replica.start().endpoint]
        racers = []
        for seed in range(8):
            command = [sys.executable, "-m", "tests.support.challenge_racer", key, str(seed), *endpoints]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            racers.append(
                stack.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[4], text=True, **pipes))
            )
            stack.callback(racers[-1].kill)
        assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 8
        for racer in racers:
            print(*(image.tobytes().hex() for image in levels), file=racer.stdin, flush=True)
        lines = [racers[0].stdout.readline() for _ in range(2)]
        isolated_server.stop(signal.SIGKILL)
        spent_at_kill = isolated_server.get_spent_queries(key)
        for racer in racers:
            racer.stdin.close()
        lines += [line for racer in racers for line in racer.stdout]
        assert [racer.wait() for racer in racers] == [0] * 8

    answered_counts, answered_total = Counter(), 0
    for contents, named in map(json.loads, lines):
        answered_total += len(contents)
        answered_counts.update(sample for pair in zip(contents, named, strict=True) for sample in set(pair))
    assert answered_counts == dict.fromkeys(range(4), BUDGET)
    assert 0 < spent_at_kill < isolated_server.get_spent_queries(key) == answered_total
    assert not verify_ledger(isolated_server.ledger).problems
