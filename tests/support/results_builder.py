"""Writes run directories directly, so that a test states each image's result."""

import json
from dataclasses import asdict

from attack_client.analysis.result_set import load_results
from attack_client.engine.result import SampleResult
from attack_client.storage.directories import RunDirectory

MISCLASSIFIED = "misclassified"
SURVIVED = "survived"
UNFINISHED = "unfinished"
INCONCLUSIVE = "inconclusive"


class ResultsBuilder:
    def __init__(self, path):
        self._path = path
        self._directories = []

    def add_run(self, model, attack, images, *, access="gradient", surrogate=None, columns=None, **fields):
        """Write a run in the stored format, and return the builder.

        Each of `images` is one of the constants above, the distance of an adversarial example, or a trace of
        (query, distance) pairs. `columns` overrides columns of the rows, and `fields` keys of the manifest or of its
        identity. An image without an adversarial example has used the query cap, `queries`.
        """
        identity = {
            "model": model,
            "fingerprint": f"of {model}",
            "surrogates": [[surrogate, f"of {surrogate}"]] if surrogate else [],
            "attack": attack,
            "norm": "linf",
            "eps": None,
            "normalised": False,
            "target": None,
            "kappa": 0,
            "pixels": "float",
            "check_rounding": False,
            "settings": {},
            "draws": 1,
            "queries": 100,
            "queries_per_try": None,
            "fast": False,
            "seed": 0,
        }
        identity = {name: fields.pop(name, default) for name, default in identity.items()}
        manifest = {
            "format": 1,
            "tag": "tag",
            "kind": "attack",
            "cell": "cell",
            "identity": identity,
            "at_work": False,
            "attempts": 1,
            "started": "2026-01-01T00:00:00+00:00",
            "version": "0",
            "gateways": [],
            "public_key": "",
            "shape": [3, 8, 8],
            "classes": 1000,
            "random": False,
            "defenses": [],
            "stand_ins": [],
            "parameters": 10,
            "training": "",
            "data": "data",
            "images": len(images),
            "notes": [],
            "access": "label" if surrogate else access,
            "transfers": bool(surrogate),
            "finds_smallest": False,
            "full_cap": identity["queries"],
            "labels": [0] * len(images),
            **fields,
        }
        rows = [_build_row(sample, image, identity["queries"]) for sample, image in enumerate(images)]
        for name, values in (columns or {}).items():
            for row, value in zip(rows, values, strict=True):
                row[name] = value

        directory = RunDirectory(self._path / str(len(self._directories)))
        directory.path.mkdir()
        directory.manifest_path.write_text(json.dumps(manifest))
        directory.rows_path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        self._directories.append(directory)
        return self

    def load_results(self):
        return load_results(self._directories)

    def load_last_run(self):
        return self.load_results().runs[-1]


def build_images(broken_count, distance=0.01, query=1):
    """Return 40 images. The first `broken_count` are broken at `distance` by `query`, and the rest survive."""
    return [[(query, distance)]] * broken_count + [SURVIVED] * (40 - broken_count)


def _build_row(sample, image, query_cap):
    """Return a row without `diagnostics`, as older versions wrote it."""
    if isinstance(image, str):
        result = SampleResult(
            sample,
            status=UNFINISHED if image == INCONCLUSIVE else image,
            stop="zero gradient" if image == INCONCLUSIVE else "attack ended",
            label=0,
            clean_correct=image != MISCLASSIFIED,
            queries=query_cap,
        )
    else:
        queries, distances = zip(*(image if isinstance(image, list) else [(1, image)]), strict=True)
        result = SampleResult(
            sample,
            status="broken",
            stop="attack ended",
            label=0,
            clean_correct=True,
            success=True,
            distance=distances[-1],
            queries=queries[-1],
            trace_queries=queries,
            trace_distances=distances,
        )
    row = asdict(result) | {"attempt": 1, "file": "", "digest": sample}
    del row["diagnostics"]
    return row
