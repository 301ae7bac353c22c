"""The source robustbench:NAME. All but the first test need that package, and none downloads anything."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from model_server.runtime.backends.onnxruntime import open_session
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources import import_model, robustbench_hub
from zoogate.errors import InvalidInput

requires_robustbench = pytest.mark.skipif(find_spec("robustbench") is None, reason="needs the extra `robustbench`")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def test_a_missing_package_is_reported_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "robustbench.utils", None)
    with pytest.raises(InvalidInput, match=r"zoogate\[robustbench\]") as error:
        import_model("robustbench:Wong2020Fast", ImportOptions())
    assert error.value.code == "missing_dependency"


@requires_robustbench
@pytest.mark.parametrize(
    ("name", "expected_path"),
    [
        ("Wong2020Fast", "cifar10/Linf/Wong2020Fast"),
        ("imagenet/wong2020fast", "imagenet/Linf/Wong2020Fast"),
        ("L2/Rice2020Overfitting", "cifar10/L2/Rice2020Overfitting"),
        ("cifar100/Linf/Rice2020Overfitting", "cifar100/Linf/Rice2020Overfitting"),
        ("Salman2020Do_R18", "imagenet/Linf/Salman2020Do_R18"),
    ],
)
def test_a_name_selects_one_model(name, expected_path):
    model_dicts = robustbench_hub._import_robustbench()[1].model_dicts
    assert robustbench_hub._find_entry(name, model_dicts).path == expected_path


@requires_robustbench
@pytest.mark.parametrize("name", ["Wong2020Fats", "cifar100/Wong2020Fast"])
def test_an_unknown_name_is_refused_with_the_nearest(name):
    with pytest.raises(InvalidInput, match=r"(mean|from).*Wong2020Fast"):
        import_model(f"robustbench:{name}", ImportOptions())


@requires_robustbench
def test_a_cached_checkpoint_is_served_with_the_logits_of_the_packages_module(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    module = robustbench_hub._import_robustbench()[1].cifar10.Wong2020FastNet().eval()
    checkpoint_path = tmp_path / "zoogate/robustbench/cifar10/Linf/Wong2020Fast.pt"
    checkpoint_path.parent.mkdir(parents=True)
    torch.save(module.state_dict(), checkpoint_path)
    model = import_model("robustbench:Wong2020Fast", ImportOptions())
    images = torch.rand(2, 3, 32, 32)
    logits = open_session(model.graph, threads=1).run(None, {"images": images.numpy()})[0]
    np.testing.assert_allclose(logits, module(images).detach(), atol=1e-4)
    assert model.card.class_names[9] == "truck"
