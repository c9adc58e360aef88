"""The work between two iterations, with and without the launcher. It needs the suites."""

import contextlib
import copy
import functools
import runpy
import statistics
import time

import timing  # isort: skip
import paddle
import paddleseg
import ppdet.modeling
import ppdet.optimizer
from paddleclas import DeiT_tiny_patch16_224
from paddleseg.optimizers import custom_optimizers
from paddleseg.utils import ema as seg_ema

import paddle_opt_ext


def print_head(*columns):
    print("\n| | " + " | ".join(columns) + " |\n" + "|---" * (1 + len(columns)) + "|")


def print_row(title, *figures):
    print(f"| {title} | " + " | ".join(f"{figure:.1f}" for figure in figures) + " |", flush=True)


def compare(stock, launched, seconds):
    """Returns the median ms of each, and how many times as fast the second is."""
    times = timing.take_turns({"stock": stock, "launcher": launched}, seconds)
    slow, fast = map(statistics.median, times.values())
    return slow, fast, slow / fast


def with_gradients(model):
    for param in model.parameters():
        if not param.stop_gradient:
            param.grad = 0.01 * paddle.randn(param.shape)
    return model


# Whole iterations.

RECIPES = {
    "ResNet-50, Momentum": (paddle.vision.models.resnet50, "Momentum", {"weight_decay": 1e-4}),
    "DeiT-tiny, AdamW": (DeiT_tiny_patch16_224, "AdamW", {"weight_decay": 0.05}),
}
IMAGES, LABELS = paddle.randn([2, 3, 224, 224]), paddle.to_tensor([1, 2])


def iteration(network, name, options, step_times):
    model = network()
    optimizer = getattr(paddle.optimizer, name)(1e-4, parameters=model.parameters(), **options)

    def run():
        paddle.nn.functional.cross_entropy(model(IMAGES), LABELS).backward()
        start = time.perf_counter()
        optimizer.step()
        step_times.append(1e3 * (time.perf_counter() - start))
        optimizer.clear_grad()

    return run


def time_iterations():
    print_head("Step, stock", "Step, launcher", "Iteration, stock", "Iteration, launcher")
    for title, recipe in RECIPES.items():
        steps = [], []
        with paddle_opt_ext.install():
            launched = iteration(*recipe, steps[1])
        whole = compare(iteration(*recipe, steps[0]), launched, 8)
        print_row(title, *map(statistics.median, steps), *whole[:2])


# Weight averages.


def ppyoloe():
    """PP-YOLOE+ small, as its shipped config builds it."""
    size = {"width_mult": 0.5, "depth_mult": 0.33}
    modeling = ppdet.modeling
    backbone = modeling.CSPResNet(return_idx=[1, 2, 3], use_large_stem=True, use_alpha=True, **size)
    channels = [shape.channels for shape in backbone.out_shape]
    neck = modeling.CustomCSPPAN(channels, [768, 384, 192], act="swish", spp=True, **size)
    head = modeling.PPYOLOEHead([shape.channels for shape in neck.out_shape])
    return modeling.PPYOLOE(backbone, neck, head)


def pp_liteseg():
    return paddleseg.models.PPLiteSeg(19, paddleseg.models.backbones.STDC2())


def detection_average(model):
    ema = ppdet.optimizer.ModelEMA(model)
    return ema.update


def seg_average(model):
    return functools.partial(seg_ema.update_ema_model, copy.deepcopy(model), model, step=100)


AVERAGED = {
    "PaddleDetection, PP-YOLOE+ s": (ppyoloe, detection_average),
    "PaddleSeg, PP-LiteSeg B": (pp_liteseg, seg_average),
}


def average_update(network, make_average):
    update = make_average(network())
    for _ in range(3):  # the first updates are taken both ways
        update()
    return update


def time_averages():
    print_head("EMA, stock", "EMA, launcher", "times as fast")
    for title, recipe in AVERAGED.items():
        stock = average_update(*recipe)
        with paddle_opt_ext.install():
            print_row(title, *compare(stock, average_update(*recipe), 3))


# Layer-wise rates.

TRANSFORMERS = {"ViT, 0.3M": (48, 12), "ViT-tiny, 5M": (192, 12), "ViT-base, 85M": (768, 12)}


def layerwise_step(width, depth, launched):
    """PaddleSeg's AdamWDL. Its module is run anew, so that it derives from the current AdamW."""
    blocks = [paddle.nn.TransformerEncoderLayer(width, 3, 4 * width) for _ in range(depth)]
    model = with_gradients(paddle.nn.LayerDict({"blocks": paddle.nn.LayerList(blocks)}))
    names = {param.name: f"backbone.{name}" for name, param in model.named_parameters()}
    with paddle_opt_ext.install() if launched else contextlib.nullcontext():
        optimizer = runpy.run_path(custom_optimizers.__file__)["AdamWDL"](
            1e-4,
            parameters=model.parameters(),
            weight_decay=0.05,
            layerwise_decay=0.65,
            n_layers=depth,
            name_dict=names,
        )
    return optimizer.step


def time_layerwise_rates():
    print_head("AdamWDL, stock", "AdamWDL, launcher", "times as fast")
    for title, size in TRANSFORMERS.items():
        print_row(title, *compare(layerwise_step(*size, False), layerwise_step(*size, True), 2))


if __name__ == "__main__":
    print("Median ms.")
    time_averages()
    time_layerwise_rates()
    time_iterations()
