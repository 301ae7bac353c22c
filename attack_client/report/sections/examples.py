"""A sample of verified adversarial examples, each with its clean image and its perturbation."""

from collections.abc import Iterator
from itertools import zip_longest

from attack_client.analysis.columns import group_by
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults
from attack_client.engine.norms import format_distance, format_norm
from attack_client.report.blocks import Block, Example, ExampleGrid
from attack_client.report.formatting import format_run_title
from attack_client.storage.gallery import GalleryItem, load_gallery
from zoogate.formatting import format_count

_MAX_EXAMPLES = 12


def build_examples_section(results: ResultSet) -> Iterator[Block]:
    """Yield a grid of up to 12 stored examples, spread over the models and the attacks; nothing if there are none."""
    successful_runs = [run for run in results.attack_runs if run.broken_mask.any()]
    run_queues = []
    for model_runs in group_by(successful_runs, lambda run: run.model_label).values():
        runs_by_attack = group_by(model_runs, lambda run: (run.identity.attack, run.access_level))
        run_queues.append([attack_runs[0] for attack_runs in runs_by_attack.values()])
    # Round-robin over the models, with one run of each attack.
    runs = [run for round_runs in zip_longest(*run_queues) for run in round_runs if run][:_MAX_EXAMPLES]

    examples = []
    for index, run in enumerate(runs):
        items = list(load_gallery(run.directory.gallery_path).items())
        offset = index // len(run_queues) % max(len(items), 1)  # Each round starts at another image.
        for sample, item in (items[offset:] + items[:offset])[: _MAX_EXAMPLES // len(runs)]:
            examples.append(_build_example(run, sample, item, include_title=len(results.attack_runs) > 1))
    if examples:
        yield ExampleGrid(examples)


def _build_example(run: RunResults, sample: int, item: GalleryItem, include_title: bool) -> Example:
    """Return a gallery `item` as its captioned pictures: the clean image, the perturbation and the example."""
    norm = run.norm
    caption_parts = [format_run_title(run)] if include_title else []
    caption_parts.append(item.file or f"sample {sample}")
    caption_parts.append(item.transform or f"{format_norm(norm)} {format_distance(item.distance, norm)}")
    if not run.is_external:
        caption_parts.append(format_count(item.queries, "query", "queries"))
    gain = f"{item.gain:,.0f}" if item.gain >= 10 else f"{item.gain:.2g}"
    labels = [f"clean: {item.label}", f"perturbation ×{gain}", f"adversarial: {item.prediction}"]
    return Example(" · ".join(caption_parts), list(zip(item.pictures, labels, strict=True)))
