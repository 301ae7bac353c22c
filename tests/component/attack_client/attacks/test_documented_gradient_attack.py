"""The example gradient attack of docs/attacks.md."""

import re

from attack_client.attacks import ATTACKS
from tests.support import toys
from tests.support.local_models import LinearModule, attack_images, open_modules


def test_the_example_gradient_attack_finds_adversarial_examples(tmp_path, request, monkeypatch):
    page = (request.config.rootpath / "docs/attacks.md").read_text()
    namespace = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], namespace)
    monkeypatch.setitem(ATTACKS._loaded, "margin-ascent", namespace["ATTACK"])
    images = toys.make_images(3)
    _, examples = attack_images(open_modules(victim=LinearModule()), "margin-ascent", images, tmp_path / "run", eps=0.2)
    assert (toys.compute_logits(examples).argmax(axis=1) != toys.compute_logits(images).argmax(axis=1)).all()
