import math
from unittest.mock import patch

import pytest

from zoogate import registry
from zoogate.errors import InvalidInput
from zoogate.registry import Registry

BUILT_IN = {"sine": "math:sin", "broken": "math:missing"}


@pytest.mark.parametrize(("name", "code"), [("sin", "unknown_function"), ("broken", "import_failed")])
def test_unavailable_member_is_reported_by_cause(name, code):
    with pytest.raises(InvalidInput) as raised:
        Registry("function", BUILT_IN)[name]
    assert (raised.value.code, raised.value.value) == (code, name)


def test_entry_points_are_scanned_once_per_search_path(tmp_path, monkeypatch):
    functions = Registry("function", BUILT_IN)
    assert functions.load_available() == {"sine": math.sin}
    metadata_directory = tmp_path / "plugin-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[zoogate.functions]\ncosine = math:cos\n")
    monkeypatch.syspath_prepend(tmp_path)
    with patch.object(registry, "entry_points", wraps=registry.entry_points) as scan:
        assert functions.list_names() == ["sine", "broken", "cosine"]
        assert functions.load_available() == {"sine": math.sin, "cosine": math.cos}
    assert scan.call_count == 1
