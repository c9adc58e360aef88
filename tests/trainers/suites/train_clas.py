"""Trains with PaddleClas's Engine, and writes each step's loss to losses.json."""

import json
from pathlib import Path

import paddle
import paddleclas  # noqa: F401 (puts ppcls on the path)
import ppcls.arch
import ppcls.optimizer.optimizer
from ppcls.arch.backbone.model_zoo.vision_transformer import VisionTransformer
from ppcls.engine.engine import Engine
from ppcls.utils.config import get_config, parse_args


class AdamWDLImpl(paddle.optimizer.AdamW):
    """Stands in for PaddleClas's AdamWDL, which none of its PyPI releases has.

    It leans on the same private parts of AdamW. Like the original, it decays a weight itself and
    then lets AdamW decay it again, and scales a parameter's rate only for the length of one call.
    It also remembers the factor of its decay by the rate's tensor, which never changes.
    """

    def __init__(self, ratios, weight_decay, **arguments):
        self.set_param_lr_func = lambda parameter: ratios[parameter.name]
        self._lr_to_coeff = {}
        self._coeff = weight_decay
        super().__init__(weight_decay=weight_decay, **arguments)

    def _append_optimize_op(self, block, pair):
        parameter = pair[0]
        if self._apply_decay_param_fun(parameter.name):
            assert isinstance(self._learning_rate, paddle.optimizer.lr.LRScheduler)
            assert not self._multi_precision
            scheduled = self._create_param_lr(pair)
            kept = self._lr_to_coeff.setdefault(scheduled, 1.0 - self._coeff * scheduled)
            with block.program._optimized_guard(list(pair)):
                self._params_name.add(parameter.name)
                paddle.assign(kept * parameter, output=parameter)
        attributes = parameter.optimize_attr
        rate = attributes["learning_rate"]
        attributes["learning_rate"] = rate * self.set_param_lr_func(parameter)
        try:
            return super()._append_optimize_op(block, pair)
        finally:
            attributes["learning_rate"] = rate


def layerwise_adamw(layerwise_decay, **arguments):
    """A builder in the form that PaddleClas's build_optimizer calls."""

    def build(model_list):
        model = model_list[0]
        layers = [model.patch_embed, *model.blocks]
        ratios = {parameter.name: 1.0 for parameter in model.parameters()}
        for depth, layer in enumerate(reversed(layers), 1):
            ratios.update({p.name: layerwise_decay**depth for p in layer.parameters()})
        matrices = {p.name for p in model.parameters() if p.ndim > 1}
        return AdamWDLImpl(
            ratios,
            parameters=model.parameters(),
            apply_decay_param_fun=lambda name: name in matrices,
            **arguments,
        )

    return build


class RecordedLoss(paddle.nn.Layer):
    """Also gives losses the shape [1], without which this release cannot log them on Paddle 3."""

    def __init__(self, loss):
        super().__init__()
        self.loss = loss
        self.values = []

    def forward(self, output, label):
        losses = self.loss(output, label)
        self.values.append(losses["loss"].item())
        return {name: loss.reshape([1]) for name, loss in losses.items()}


def main():
    # Configs name things in these two modules. The named transformers have 5M weights or more.
    ppcls.arch.VisionTransformer = VisionTransformer
    ppcls.optimizer.optimizer.AdamWDL = layerwise_adamw

    arguments = parse_args()
    config = get_config(arguments.config, overrides=arguments.override)
    config.profiler_options = None
    engine = Engine(config, mode="train")
    engine.train_loss_func = RecordedLoss(engine.train_loss_func)
    engine.train()
    Path("losses.json").write_text(json.dumps(engine.train_loss_func.values))


if __name__ == "__main__":
    main()
