"""Trains with PaddleSeg's builder and loop, and writes each step's loss to losses.json."""

import argparse
import json
from pathlib import Path

import paddle
from paddleseg.core import train
from paddleseg.cvlibs import Config, SegBuilder, manager
from paddleseg.models import layers
from paddleseg.utils import utils


@manager.MODELS.add_component
class SmallSegmenter(paddle.nn.Layer):
    """A model of PaddleSeg's layers, so small that a run takes a second."""

    def __init__(self, num_classes, in_channels=3):
        super().__init__()
        self.body = layers.ConvBNReLU(in_channels, 8, 3, bias_attr=False)
        self.head = paddle.nn.Conv2D(8, num_classes, 1)

    def forward(self, images):
        return [self.head(self.body(images))]


@manager.LOSSES.add_component
class RecordedLoss(paddle.nn.Layer):
    """Cross entropy of shape [1]. This release's own fails on Paddle 3, and it logs no scalar."""

    def __init__(self, ignore_index=255):
        super().__init__()
        self.values = []

    def forward(self, logits, labels):
        loss = paddle.nn.functional.cross_entropy(logits.transpose([0, 2, 3, 1]), labels)
        self.values.append(loss.item())
        return loss.reshape([1])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("-c", "--config")
    parser.add_argument("--resume_model")
    arguments = parser.parse_args()
    paddle.set_device("cpu")
    utils.set_seed(0)
    config = Config(arguments.config)
    builder = SegBuilder(config)
    train(
        builder.model,
        builder.train_dataset,
        optimizer=builder.optimizer,
        iters=config.iters,
        batch_size=config.batch_size,
        resume_model=arguments.resume_model,
        save_interval=4,
        log_iters=1,
        use_ema=True,
        losses=builder.loss,
    )
    Path("losses.json").write_text(json.dumps(builder.loss["types"][0].values))


if __name__ == "__main__":
    main()
