"""Small classifiers of 8×8 images, whose logits and minimum adversarial distances have closed forms."""

import numpy as np
import onnx

SHAPE = (3, 8, 8)
SIZE = 192


def make_weights(classes=4, seed=2):
    """Return the seeded `SIZE`×`classes` weight matrix of the linear toy model."""
    return np.random.default_rng(seed).normal(0, 0.5, (SIZE, classes)).astype(np.float32)


def compute_logits(images, classes=4):
    """Return the linear toy model's logits in float64, computed independently of any engine."""
    return (images.reshape(len(images), -1).astype(np.float64) - 0.5) @ make_weights(classes)


def make_images(count, seed=1, low=64, high=192):
    """Return 8-bit images as floats. The default range prevents the clipping of minimum-norm examples."""
    return (np.random.default_rng(seed).integers(low, high, (count, *SHAPE)) / 255).astype(np.float32)


def make_confident_images(count):
    """Return 8-bit images that are ever farther from the decision boundary, so that several pixels must change."""
    images, weights = make_images(count, low=0, high=256), make_weights().T.reshape(-1, *SHAPE)
    directions = weights[np.arange(count) % 4] - weights.mean(axis=0)
    shifted = images + np.linspace(0.15, 0.5, count).reshape(-1, 1, 1, 1) * directions
    return (np.rint(shifted.clip(0, 1) * 255) / 255).astype(np.float32)


def compute_min_pixel_counts(images, classes=4, region=1):
    """Return how many pixels of each image must change, taking those with the largest effect in `region` first."""
    scores = compute_logits(images, classes)
    class_weights = (make_weights(classes).T.astype(np.float64).reshape(classes, *SHAPE) * region).reshape(
        classes, 3, -1
    )
    differences = class_weights - class_weights[scores.argmax(axis=1), None]
    values = images.reshape(len(images), 1, 3, -1)
    gains = np.sort(np.maximum(differences * (1 - values), -differences * values).sum(axis=2))[..., ::-1]
    gaps = scores.max(axis=1, keepdims=True) - scores
    return 1 + (gains.cumsum(axis=2) <= gaps[..., None]).sum(axis=2).min(axis=1)


def compute_min_distances(points, norm, classes=4, targets=None):
    """Return each point's distance to the decision boundary: the logit gap over the weight difference's dual norm."""
    if norm == "patch":
        return compute_min_patch_sides(points, classes)
    if norm == "l0":
        return compute_min_pixel_counts(points, classes)
    scores = compute_logits(points, classes)
    class_weights = make_weights(classes).T.astype(np.float64)
    labels = scores.argmax(axis=1)
    dual_order = {"linf": 1, "l2": 2, "l1": np.inf}[norm]
    gradient_norms = np.linalg.norm(class_weights[None] - class_weights[labels][:, None], dual_order, axis=2)
    with np.errstate(invalid="ignore"):
        distances = (scores.max(axis=1, keepdims=True) - scores) / gradient_norms
    return np.nanmin(distances, axis=1) if targets is None else distances[np.arange(len(points)), targets]


def compute_min_patch_sides(images, classes=4, region=1):
    """Return the side of each image's smallest adversarial square, by trying all. `region` is 0 at fixed pixels."""
    scores = compute_logits(images, classes)
    class_weights = make_weights(classes).T.astype(np.float64).reshape(classes, *SHAPE)
    differences = class_weights[None] - class_weights[scores.argmax(axis=1)][:, None]
    gains = np.maximum(differences * (1 - images[:, None]), -differences * images[:, None]).sum(axis=2) * region
    gaps, sides = scores.max(axis=1, keepdims=True) - scores, np.full(len(images), np.inf)
    for side in range(SHAPE[1], 0, -1):
        window_gains = np.lib.stride_tricks.sliding_window_view(gains, (side, side), axis=(2, 3)).sum(axis=(4, 5))
        sides[(window_gains.max(axis=(2, 3)) > gaps).any(axis=1)] = side
    return sides


def make_patch_images(count, side):
    """Return images whose smallest adversarial square has `side`, which is at most 3."""
    images = make_images(2000, low=0, high=256)
    return images[compute_min_patch_sides(images) == side][:count]


def build_model(body, classes=4, **constants):
    """`body` is in ONNX's text form. `SCORE(x)` stands for the linear classifier, whose logits are `z`."""
    for name in ("x", "changed"):
        body = body.replace(f"SCORE({name})", f"c = Sub({name}, half)\n flat = Flatten(c)\n z = MatMul(flat, W)\n")
    header = '<ir_version: 8, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(f"{header} toy (float[N,3,8,8] x) => (float[N,{classes}] y) {{ {body} }}")
    for name, value in ({"W": make_weights(classes), "half": 0.5} | constants).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value, np.float32), name))
    return model


def build_linear_model(classes=4, **constants):
    return build_model("SCORE(x) y = Identity(z)", classes, **constants)


def build_saturated_model():
    """The linear model's decisions, as probabilities that are all 0 or 1."""
    return build_model("SCORE(x) large = Mul(z, gain)\n y = Softmax(large)", gain=50)


def build_rounding_model():
    """The linear model on 8-bit values, so that its gradient is zero."""
    body = "up = Mul(x, top)\n whole = Round(up)\n changed = Div(whole, top)\n SCORE(changed) y = Identity(z)"
    return build_model(body, top=255)


def build_constant_model():
    """Class 0 for every image in [0,1]. The gradient is tiny but not zero, or `add` would reject the model."""
    return build_model("SCORE(x) faint = Mul(z, gain)\n y = Add(faint, bias)", gain=1e-12, bias=[5, 1, 0, -1])


def build_nan_model():
    """The linear model, but NaN for an image whose first pixel is exactly 0.125."""
    body = """SCORE(x) pixels = Flatten(x)
        first = MatMul(pixels, pick)
        gap = Sub(first, mark)
        one = Div(gap, gap)
        y = Mul(z, one)"""
    return build_model(body, pick=np.eye(SIZE, 1), mark=0.125)


def build_convolutional_model():
    """Two convolutions and a smooth activation, so that finite differences are accurate."""
    rng = np.random.default_rng(3)
    body = """a = Conv<pads=[1,1,1,1]>(x, K1)
        b = Tanh(a)
        changed = Conv<pads=[1,1,1,1]>(b, K2)
        SCORE(changed) y = Identity(z)"""
    return build_model(body, K1=rng.normal(0, 0.3, (4, 3, 3, 3)), K2=rng.normal(0, 0.3, (3, 4, 3, 3)))
