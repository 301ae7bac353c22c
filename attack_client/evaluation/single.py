"""`evaluate`: one attack on one model."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from attack_client.api.finalization import finalize_run
from attack_client.api.runs import execute_run
from attack_client.cli.single import show_run_progress
from attack_client.evaluation.data import EvaluationData
from attack_client.evaluation.errors import convert_run_errors, name_keywords_in_errors, require_gate_passed
from attack_client.evaluation.models import (
    LoadingOptions,
    Model,
    ModelOpener,
    get_model_name,
    is_module,
    name_models,
    select_device,
)
from attack_client.evaluation.results import EvaluationResult, Result, ResultDirectory, get_result_path
from attack_client.jobs.options import RunOptions, validate_options
from attack_client.jobs.registry import ATTACK_JOB_TYPE
from attack_client.remote.gateway import Gateway
from attack_client.remote.global_generators import preserve_global_generators
from attack_client.report.release_gate import create_release_gate
from attack_client.storage.directories import RunDirectory
from zoogate.access import Access
from zoogate.settings import SettingValue


@name_keywords_in_errors
@preserve_global_generators()
def evaluate(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    eps: float | str | None = None,
    attack: str = "auto",
    norm: str | None = None,
    out: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    name: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    size: int | Sequence[int] | None = None,
    output: str | int | None = None,
    model_options: Mapping[str, Any] | None = None,
    gateway: Gateway | None = None,
    normalised: bool = False,
    mask: Any = None,
    target: Any = None,
    kappa: float | None = None,
    pixels: str = "float",
    check_rounding: bool = False,
    surrogates: Model | Sequence[Model] | Mapping[str, Model] = (),
    effort: str | None = None,
    steps: int | None = None,
    queries: int | None = None,
    queries_per_try: int | None = None,
    draws: int | None = None,
    settings: Mapping[str, SettingValue] | None = None,
    seed: int = 0,
    fast: bool | None = None,
    device: str | None = None,
    batch: int | None = None,
    fail_under: float | str | None = None,
    baseline: Result | str | os.PathLike[str] | None = None,
    max_drop: float | str | None = None,
    allow_weak_attack: bool = False,
    allow_chance: bool = False,
    verbose: bool = True,
) -> EvaluationResult:
    """Attack `model` on `images`, and return its clean and robust accuracy and the adversarial examples.

    Every query is counted, and every success is verified with a fresh query. A torch module runs in this process, on
    its own device and in evaluation mode. Afterwards it is as it was, also after an exception.

    Args:
        model: A `torch.nn.Module`; a source, such as "resnet.onnx" or "timm:resnet18.a1_in1k"; or a served model,
            as `gateway.model("NAME")` or by its name.
        images: A tensor or an array, with floats in [0,1] or uint8; a `Dataset`, a `DataLoader` or another
            iterable; or a path that `--data` accepts. They must not be normalized: see `mean`.
        labels: A class index for each image, unless `images` includes them. Without labels, the attack changes the
            model's own predictions.
        eps: The perturbation budget for pixels in [0,1], such as 8 / 255 or "8/255". Without it, the attack searches
            each image's smallest perturbation, which gives the robust accuracy at every eps.
        attack: "auto" (gradients), "auto-score", "auto-label", or another name from `attack-client attacks`.
            For "spatial", `eps` is in degrees (default 30); for "corruptions", it is a severity (default 5).
        norm: "linf", "l2", "l1", "l0" or "patch". Default: the attack's first norm, which is "linf" for "auto".
        out: The output directory, for the results, the examples and the report. The same call resumes there, and
            one with another model, data or settings is refused. Default: a temporary directory.
        limit: The number of images to evaluate: the first, or a stratified sample of data that is grouped by class.
        name: The model's name in the results. Default: its class, file or served name.
        mean: The mean that is subtracted from the pixels before the model sees them: one value, or one per channel.
        std: The standard deviation by which they are then divided.
        size: The model's input size, as a side or (height, width). Default for a module: that of the images.
        output: The key, field or index of the class scores, if the model has several outputs.
        model_options: For a source, further options of `model-server add`, such as {"weights": "best.pt"}.
        gateway: The gateway on which a string in `model` or `surrogates` names a model. Default: `connect()`, unless
            the string is a source.
        normalised: Whether `eps` is an L2 distance divided by √(C·H·W).
        mask: The region that the attack may change in every image: an image file, a PIL image, an array or a tensor.
            One of another size is resized and cropped as an image is.
        target: "random", "least-likely", "file" or a class, for a targeted attack; or a tensor, an array or a list
            with one of the model's classes for each image.
        kappa: The logit margin that an adversarial example must reach. Default: 0.
        pixels: "float", or "uint8" to query only 8-bit images.
        check_rounding: Whether to spend one query on testing each example after rounding to 8 bits.
        surrogates: Models from which to take the gradients instead, in any form of `model`, or a dict of them by name.
            It needs a transfer attack such as "mim", or "guided" or "auto-label".
        effort: "quick", "standard" or "thorough", for the "auto" and "patch" attacks.
        steps: The iterations of a gradient attack, such as "pgd".
        queries: The attack's query cap for each image.
        queries_per_try: A score attack's query cap at each radius of a minimum-norm search.
        draws: The EOT samples for each gradient of a stochastic model. Default: 20.
        settings: The attack's settings by name, as for `--set`.
        seed: The random seed of the attack, and of a module's draws.
        fast: Whether a server may compute gradients in reduced precision. Default: on a GPU, with `eps`.
        device: "auto", "cpu" or "cuda:N", for a gradient attack's steps. Default: a module's own device, or "auto".
        batch: The most images in one forward pass or request. Lower it if memory runs out.
        fail_under: The lowest robust accuracy that passes the release gate, such as 0.45 or "45%".
        baseline: An earlier result on the same images, or its output directory, to compare with image by image.
        max_drop: The largest drop from `baseline` that passes the release gate. Default: "2%".
        allow_weak_attack: Whether the release gate accepts a single-step attack, or one below its defaults.
        allow_chance: Whether to continue if the clean accuracy is at chance level.
        verbose: Whether to print the progress, notes and warnings to stderr.

    Raises:
        InvalidInput: An argument is invalid, or the module raised the exception in `__cause__`.
        CheckFailed: The release gate failed. The error's `result` is the result that would have been returned.
        BudgetSpent: A served model's query budget ran out. With `out`, the finished images are saved.
    """
    default_name = get_model_name(model)
    name = name or default_name
    surrogate_models = name_models(surrogates, [name])
    has_image_targets = isinstance(target, list | tuple) or getattr(target, "ndim", 0) > 0
    keywords = {
        "eps": eps.item() if hasattr(eps, "item") else eps,  # type: ignore[union-attr]
        "norm": norm,
        "limit": limit,
        "normalised": normalised,
        "mask": mask,
        "target": "file" if has_image_targets else target,
        "kappa": kappa,
        "pixels": pixels,
        "check_rounding": check_rounding,
        "surrogates": list(surrogate_models),
        "effort": effort,
        "steps": steps,
        "queries": queries,
        "queries_per_try": queries_per_try,
        "draws": draws,
        "settings": settings or {},
        "seed": seed,
        "fast": fast,
        "device": str(device or select_device(model)),
        "batch": batch,
        "allow_chance": allow_chance,
    }
    options = RunOptions.from_keywords(attack, "", keywords)
    is_white_box = validate_options(options).attack.access == Access.GRADIENT and not surrogate_models
    gate = create_release_gate(
        fail_under, None if baseline is None else get_result_path(baseline), max_drop, allow_weak_attack
    )
    data = EvaluationData(images, labels, options.limit, target if has_image_targets else None)
    options = replace(options, data=data.path)
    result_directory = ResultDirectory(out)
    directory = RunDirectory(result_directory.path)
    gate.validate_run(options, directory)
    with convert_run_errors(is_module(model)), ExitStack() as stack:
        stack.enter_context(directory.lock_directory())
        opener = ModelOpener(stack, directory, data, gateway, options.seed, options.batch)
        loading_options = LoadingOptions(mean, std, size, output, model_options)
        victim = opener.open_model(name, model, loading_options, Access.GRADIENT if is_white_box else Access.SCORES)
        models = [victim, *(opener.open_model(*entry) for entry in surrogate_models.items())]
        dataset = data.create_dataset(victim.metadata.card)
        observer = show_run_progress if verbose else None
        run_result = execute_run(ATTACK_JOB_TYPE, options, models, dataset, directory, observer, gate)
        gateways = list(dict.fromkeys(handle.gateway for handle in models))
        final_results = finalize_run(directory, gateways, gate, writes_report=out is not None)
    final_results.require_reconciled()
    run_result.require_complete()
    result = EvaluationResult(result_directory, final_results, data)
    if verbose:
        result.print_warnings()
    require_gate_passed(result)
    return result
