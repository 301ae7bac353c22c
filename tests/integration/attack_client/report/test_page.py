"""The report in a real browser, and its exports, with names that contain markup."""

import csv
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from itertools import product
from unittest.mock import patch
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from attack_client.report.page import write_report
from tests.support import toys
from tests.support.commands import run_command
from tests.support.results_builder import SURVIVED, ResultsBuilder

MODEL_NAME = "=1+1|</td><script>document.title='x'</script>$\\frac{$_"
FILE_PREFIX = "<img src=x onerror=alert(1)>"
SUITE = f"""
data = "images"
title = '''{MODEL_NAME}'''
models = [{{name = '''{MODEL_NAME}''', served_as = "linear"}}, "convolutional"]
threats = [{{norm = "linf", eps = 0.02, search = true}}, {{name = "fixed", norm = "linf", eps = 0.02}}]
attacks = [{{name = "auto-label", threats = "linf", queries = 60}}, {{name = "fgsm", threats = "fixed", matrix = true}}]
"""
# The report has no script. This page embeds it, and replaces itself with the browser's measurements and the DOM.
PROBE_PAGE = """<iframe src="out/report.html" width=1200 onload="
const page = this.contentDocument, root = page.documentElement;
const brokenImages = [...page.images].filter(image => !image.naturalWidth);
const hasOverflow = root.scrollWidth > root.clientWidth;
document.body.textContent = [brokenImages.length, page.scripts.length, hasOverflow, page.images.length, root.outerHTML]
  .join(' ')"></iframe>"""
PRINT_PROBE_PAGE = """<body onload="document.body.textContent = JSON.stringify(Array.from(frames, ({document}) =>
  [document.querySelector('.summary').offsetHeight, document.documentElement.scrollWidth]))">"""
# The width of A4 and the height of US Letter, without margins of 12 mm, in CSS pixels.
PAGE_WIDTH, PAGE_HEIGHT = 703, 965
CHROMIUM_FLAGS = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--no-first-run",
    "--allow-file-access-from-files",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--disable-background-networking",
    "--disable-component-update",
]


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text = ""
        self.attributes = []
        self.feed(html)

    def handle_data(self, data):
        self.text += data

    def handle_starttag(self, tag, attributes):
        self.attributes += attributes


@pytest.fixture(scope="module")
def directory(shared_server, tmp_path_factory):
    """A directory with a completed study in `out`."""
    directory = tmp_path_factory.mktemp("report")
    (directory / "images").mkdir()
    for index, image in enumerate(toys.make_images(6)):
        pixels = np.uint8(image.transpose(1, 2, 0) * 255)
        Image.fromarray(pixels).save(directory / f"images/{FILE_PREFIX}{index}.png")
    (directory / "suite.toml").write_text(SUITE)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("ZOOGATE_ENDPOINT", shared_server.endpoint)
        monkeypatch.setenv("ZOOGATE_KEY", shared_server.create_key())
        run_command("attack-client", "bench", directory / "suite.toml", f"--out={directory}/out")
    return directory


@pytest.fixture(scope="module")
def probe_output(directory):
    """The five values that PROBE_PAGE writes."""
    (directory / "probe.html").write_text(PROBE_PAGE)
    return ParsedPage(run_chromium(directory, "probe.html", "--dump-dom")).text.split(maxsplit=4)


def run_chromium(directory, page, *options):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not installed")
    command = [program, *CHROMIUM_FLAGS, f"--user-data-dir={directory}/profile", *options, (directory / page).as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, check=True).stdout


def test_chromium_shows_markup_in_names_as_text(probe_output):
    page = ParsedPage(probe_output[-1])
    assert f"Robustness report: {MODEL_NAME}" in page.text
    assert f"{FILE_PREFIX}0.png" in page.text
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    assert all(value.startswith(("data:", "#")) for name, value in page.attributes if name in ("src", "href"))


def test_only_the_sections_with_content_are_listed_and_each_is_folded(probe_output):
    headings = ["Warnings", "Rankings", "Curves", "Adaptive attacks", "Attacks", "Transfer", "Adversarial examples"]
    folded_headings = re.findall("<details><summary>(.*?)</summary>", probe_output[-1])
    assert folded_headings == [*headings, "Query reconciliation", "Method"]


def test_chromium_renders_every_image_without_horizontal_overflow(probe_output):
    broken_image_count, script_count, has_overflow, image_count, _ = probe_output
    assert (broken_image_count, script_count, has_overflow) == ("0", "0", "false")
    assert int(image_count) > 10


def test_chromium_prints_the_folded_sections(directory):
    """Folded, they would fit on the second page."""
    run_chromium(directory, "out/report.html", f"--print-to-pdf={directory}/report.pdf")
    assert (directory / "report.pdf").read_bytes().count(b"/Type /Page\n") > 2


def write_random_study(path, seed):
    """Write the report of a study with a random number of models, threat models and classes, and random names."""
    rng = np.random.default_rng(seed)
    path.mkdir()
    builder = ResultsBuilder(path)
    labels = rng.integers(rng.choice([4, 10, 1000]), size=80).tolist()
    class_names = {label: "great white shark"[: rng.integers(3, 18)] for label in labels}
    name = "resnet50_adversarial-training.a1_in1k"[: rng.choice([4, 14, 37])]
    threats = list(product(["linf", "l2"][: rng.integers(1, 3)], [None, 2 / 255, 8 / 255][: rng.integers(2, 4)]))
    for index, (norm, eps) in product(range(rng.choice([1, 3, 5, 14])), threats):
        fields = {"norm": norm, "eps": eps, "source": f"timm:timm/{name}", "class_names": class_names}
        fields["defenses"] = ["jpeg:quality=75,backward=stand-in"] * (index % 2)
        for attack, access, count in [("auto", "gradient", 80), ("square", "scores", 30)][: 1 + seed % 2]:
            distances = rng.exponential(0.01 * (index + 1), count).tolist()
            images = [SURVIVED if eps and distance > eps else distance for distance in distances]
            columns = {"label": labels[:count], "zero_gradient": [index == 1] * count}
            builder.add_run(f"{name}{index}", attack, images, access=access, columns=columns, full_cap=999, **fields)
    with patch("attack_client.report.figure_limit.MAX_FIGURE_COST", 0):
        write_report(builder.load_results(), path / "report.html")


def measure_printed_reports(directory, report_paths):
    """Return the height of each report's summary and the width of its content, in the print layout, in pixels."""
    frames = []
    for index, path in enumerate(report_paths):
        (directory / f"print{index}.html").write_text(path.read_text().replace("@media print", "@media all"))
        frames.append(f'<iframe src="print{index}.html" width={PAGE_WIDTH} scrolling=no frameborder=0></iframe>')
    (directory / "print.html").write_text(PRINT_PROBE_PAGE + "".join(frames))
    return json.loads(ParsedPage(run_chromium(directory, "print.html", "--dump-dom")).text)


def test_summary_fits_one_printed_page_and_no_table_is_wider(directory):
    report_paths = [directory / "out/report.html"]
    for seed in range(6):
        write_random_study(directory / f"study{seed}", seed)
        report_paths.append(directory / f"study{seed}/report.html")
    heights, widths = zip(*measure_printed_reports(directory, report_paths), strict=True)
    assert 0.8 * PAGE_HEIGHT < max(heights) <= PAGE_HEIGHT
    assert set(widths) == {PAGE_WIDTH}


def test_markdown_names_the_source_that_the_gateway_tells(directory):
    assert re.search(
        r"^\| convolutional \| \w+\.onnx \|", (directory / "out/report_files/summary.md").read_text(), re.M
    )


def test_every_figure_and_table_is_exported(directory):
    export_directory = directory / "out/report_files"
    figure_paths = sorted(export_directory.glob("figure-*.svg"))
    assert len(figure_paths) == (directory / "out/report.html").read_text().count("<b>Figure ") > 2
    for path in figure_paths:
        assert "script" not in {element.tag.rpartition("}")[2] for element in ElementTree.parse(path).iter()}
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    with (export_directory / "table-1.csv").open(encoding="utf-8-sig", newline="") as file:
        assert any(row["model"].startswith(f"'{MODEL_NAME}") for row in csv.DictReader(file))
    for path in export_directory.glob("*.csv"):
        assert path.with_suffix(".md").exists()
        assert path.with_suffix(".tex").exists()
