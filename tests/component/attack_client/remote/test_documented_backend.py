"""The example backend and connector of docs/architecture.md."""

import re
import sys
from types import ModuleType

import numpy as np
import pytest

from attack_client import connect
from attack_client.remote.backends import schemes
from tests.support import toys
from tests.support.local_models import attack_images
from zoogate.errors import AccessDenied, InvalidInput

WEIGHTS = toys.make_weights().T.reshape(-1, *toys.SHAPE)


@pytest.fixture
def open_linear_model(request):
    page = (request.config.rootpath / "docs/architecture.md").read_text()
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    return namespace["open_linear_model"]


def test_the_example_backend_can_be_attacked(tmp_path, open_linear_model):
    gateway = open_linear_model(WEIGHTS)
    images = toys.make_images(3)
    rows, examples = attack_images(gateway, "square", images, tmp_path / "run", eps=0.2)
    assert (toys.compute_logits(examples).argmax(axis=1) != toys.compute_logits(images).argmax(axis=1)).all()
    assert gateway.usage().spent == sum(row["queries"] + row["check_queries"] for row in rows)


def test_a_run_resumes_only_with_equal_weights(tmp_path, open_linear_model):
    arguments = ("square", toys.make_images(1), tmp_path / "run")
    attack_images(open_linear_model(WEIGHTS), *arguments, eps=0.2)
    gateway = open_linear_model(WEIGHTS.copy())
    attack_images(gateway, *arguments, eps=0.2)
    assert gateway.usage().spent == 0
    with pytest.raises(InvalidInput) as raised:
        attack_images(open_linear_model(2 * WEIGHTS), *arguments, eps=0.2)
    assert raised.value.code == "run_settings_mismatch"


def test_a_gradient_attack_is_rejected_with_the_hint_for_an_external_model(tmp_path, open_linear_model):
    with pytest.raises(AccessDenied, match="external model, add it to a gateway, or run with --local") as raised:
        attack_images(open_linear_model(WEIGHTS), "pgd", toys.make_images(1), tmp_path / "run", eps=0.2)
    assert raised.value.code == "insufficient_access"


def test_the_example_connector_can_be_attacked_through_its_scheme(request, tmp_path, monkeypatch):
    page = (request.config.rootpath / "docs/architecture.md").read_text()
    section = page.partition("### Adding an endpoint scheme")[2]
    module = ModuleType("attack_client.remote.backends.linear")
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(schemes._CONNECTORS, *re.search(r'`"(.+?)": "(.+?)"`', section).groups())
    np.save(tmp_path / "weights.npy", WEIGHTS)
    images = toys.make_images(3)
    with connect(f"linear:{tmp_path}/weights.npy?mean=0.5") as gateway:
        np.testing.assert_allclose(gateway.model("m").scores(images), toys.compute_logits(images), atol=1e-4)
        _, examples = attack_images(gateway, "square", images, tmp_path / "run", eps=0.2)
    assert (toys.compute_logits(examples).argmax(axis=1) != toys.compute_logits(images).argmax(axis=1)).all()
