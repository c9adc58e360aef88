"""The step and the whole iteration with and without the launcher's optimizers. Needs PaddleClas."""

import statistics
import time

import timing  # isort: skip
import paddle
from paddleclas import DeiT_tiny_patch16_224

import paddle_opt_ext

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


print(
    "| | Step, stock | Step, launcher | Iteration, stock | Iteration, launcher |\n"
    + "|---" * 5
    + "|"
)
for title, recipe in RECIPES.items():
    steps = [], []
    with paddle_opt_ext.install():
        launched = iteration(*recipe, steps[1])
    whole = timing.take_turns({"stock": iteration(*recipe, steps[0]), "launcher": launched}, 15)
    medians = map(statistics.median, (*steps, *whole.values()))
    print(f"| {title} | " + " | ".join(f"{ms:.1f}" for ms in medians) + " |", flush=True)
