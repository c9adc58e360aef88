"""Uses Adam as PaddleOCR does, on a small recognizer, and writes each step's loss to losses.json.

This is not PaddleOCR's code: its PyPI releases ship neither ppocr.optimizer nor ppocr.modeling.
"""

import argparse
import json
from pathlib import Path

import paddle
import yaml
from paddle import nn

EPOCHS, STEPS, BATCH, WIDTH, LETTERS = 2, 4, 4, 8, 5


class Recognizer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.columns = nn.Sequential(
            nn.Conv2D(1, 16, 4, stride=4, bias_attr=False), nn.BatchNorm2D(16), nn.Hardswish()
        )
        # A CTC head in PaddleOCR has a regularizer of its own, which overrides the optimizer's.
        own_decay = paddle.ParamAttr(regularizer=paddle.regularizer.L2Decay(0.002))
        self.head = nn.Linear(16, LETTERS + 1, weight_attr=own_decay)

    def forward(self, images, labels):
        logits = self.head(self.columns(images).squeeze(2).transpose([2, 0, 1]))
        lengths = [paddle.full([BATCH], size, "int64") for size in (WIDTH, labels.shape[1])]
        return nn.functional.ctc_loss(logits, labels, *lengths)


def build_optimizer(config, model):
    cosine = paddle.optimizer.lr.CosineAnnealingDecay(config["learning_rate"], EPOCHS * STEPS)
    schedule = paddle.optimizer.lr.LinearWarmup(cosine, 2, 0.0, config["learning_rate"])
    optimizer = paddle.optimizer.Adam(
        learning_rate=schedule,
        beta1=0.9,
        beta2=0.999,
        epsilon=1e-8,
        weight_decay=config["l2"],
        grad_clip=nn.ClipGradByNorm(config["clip_norm"]) if "clip_norm" in config else None,
        name=None,
        lazy_mode=False,
        parameters=[parameter for parameter in model.parameters() if parameter.trainable],
    )
    return optimizer, schedule


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("-c", "--config", type=Path)
    parser.add_argument("-r", "--resume")
    arguments = parser.parse_args()
    config = yaml.safe_load(arguments.config.read_text())
    paddle.set_device("cpu")
    paddle.seed(0)
    images = paddle.randn([STEPS, BATCH, 1, 4, 4 * WIDTH])
    labels = paddle.randint(1, LETTERS + 1, [STEPS, BATCH, 3], "int32")

    model = Recognizer()
    optimizer, schedule = build_optimizer(config, model)
    if arguments.resume:
        model.set_state_dict(paddle.load(f"{arguments.resume}.pdparams"))
        optimizer.set_state_dict(paddle.load(f"{arguments.resume}.pdopt"))

    losses = []
    for epoch in range(schedule.last_epoch // STEPS, EPOCHS):
        for step in range(STEPS):
            if "l2_factor_per_step" in config:
                # PaddleOCR's CosineL2Decay schedules the decay through this attribute.
                factor = config["l2_factor_per_step"] ** schedule.last_epoch
                optimizer.regularization._coeff = config["l2"] * factor
            loss = model(images[step], labels[step])
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            schedule.step()
            losses.append(loss.item())
        paddle.save(model.state_dict(), f"output/epoch_{epoch + 1}.pdparams")
        paddle.save(optimizer.state_dict(), f"output/epoch_{epoch + 1}.pdopt")
    Path("losses.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    main()
