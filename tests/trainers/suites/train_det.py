"""Trains with PaddleDetection's Trainer, and writes each step's loss to losses.json."""

import json
from pathlib import Path

import paddle
from ppdet.core.workspace import load_config, merge_config
from ppdet.engine import Trainer, set_random_seed
from ppdet.engine.callbacks import Callback
from ppdet.utils.cli import ArgsParser


class Recorder(Callback):
    def __init__(self, trainer):
        super().__init__(trainer)
        self.losses = []

    def on_step_end(self, status):
        self.losses.append(status["training_staus"].meters["loss"].value.item())


def main():
    parser = ArgsParser()
    parser.add_argument("-r", "--resume")
    arguments = parser.parse_args()
    config = load_config(arguments.config)
    merge_config(arguments.opt)
    paddle.set_device("cpu")
    set_random_seed(0)

    trainer = Trainer(config, mode="train")
    recorder = Recorder(trainer)
    trainer.register_callbacks([recorder])
    if arguments.resume:
        trainer.resume_weights(arguments.resume)
    trainer.train()
    Path("losses.json").write_text(json.dumps(recorder.losses))


if __name__ == "__main__":
    main()
