"""A tiny Llama in a real Trainer: python train_llama.py PACKAGE RUNS.

RUNS is JSON: by output folder, a run's arguments for `train`. The package paddle_opt_ext is
imported only for a run that names an optimizer, so the others show what the launcher does.
On the simulated device the Trainer has its defaults for bfloat16 O2.
"""

import contextlib
import gc
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

import numpy as np
import paddle

RANKS = int(os.environ.get("PADDLE_TRAINERS_NUM", "1"))


def in_float32(param):
    if param.dtype == paddle.float32:
        return param
    weight = param.astype("float32")
    weight.is_distributed = param.is_distributed
    return weight


@contextlib.contextmanager
def computing_in_float32(model):
    """Neither the CPU nor the device computes in anything smaller."""
    held = [(layer._parameters, dict(layer._parameters)) for layer in model.sublayers()]
    for params, own in held:
        for name in (name for name in own if own[name] is not None):
            params[name] = in_float32(own[name])
    try:
        with paddle.amp.auto_cast(enable=False):
            yield
    finally:
        for params, own in held:
            params.update(own)


def llama(package, dtype):
    transformers = importlib.import_module(f"{package}.transformers")

    class LlamaForCausalLM(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            with computing_in_float32(self):
                return super().forward(input_ids=input_ids, labels=labels)

    config = transformers.LlamaConfig(
        vocab_size=40,
        hidden_size=32,
        intermediate_size=50,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=False,
        fuse_rms_norm=False,
        _attn_implementation="eager",
    )
    paddle.utils.unique_name.switch()  # as in a new process
    model = LlamaForCausalLM(config)
    if dtype == "float32":  # stock AdamW has no bfloat16 kernel here
        for layer in model.sublayers(include_self=True):
            layer._cast_to_low_precision = False  # as amp.decorate marks its excluded_layers
    return model


def in_order(rows):
    """A resumed run may shuffle them in another way, which would change the last bits of a sum."""
    rows = sorted(rows, key=lambda row: row["labels"].tolist())
    return {key: paddle.to_tensor(np.stack([row[key] for row in rows])) for key in rows[0]}


def make_trainer(package, folder, optimizer=None, options=(), dtype="float32", seed=0, **arguments):
    trainers = importlib.import_module(f"{package}.trainer")
    overrides = arguments.pop("overrides", False)
    device = paddle.get_device().partition(":")[0]
    if device == "cpu":
        arguments = {"amp_master_grad": False, **arguments}
    else:
        arguments = {"bf16": True, "fp16_opt_level": "O2", **arguments}
    if RANKS > 1:
        arguments = {"sharding": "stage1", "sharding_parallel_size": RANKS, **arguments}
    sharers = RANKS * arguments.get("gradient_accumulation_steps", 1)
    arguments = {"per_device_train_batch_size": 8 // sharers, **arguments}
    arguments = trainers.TrainingArguments(
        str(folder),
        device=device,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        learning_rate=0.02,
        adam_epsilon=1e-5,
        weight_decay=0.1,
        report_to="none",
        disable_tqdm=True,
        **arguments,
    )
    paddle.seed(seed)
    # One batch, so that a run sees the same data on any number of ranks.
    rows = (np.arange(13) + np.random.default_rng(0).integers(0, 40, (8, 1))) % 40
    data = [{"input_ids": row[:-1], "labels": row[1:]} for row in rows]
    trainer = trainers.Trainer(
        model=llama(package, dtype), args=arguments, train_dataset=data, data_collator=in_order
    )
    trainer.losses, trainer.gradients = [], set()

    class Recorder(trainers.TrainerCallback):
        def on_log(self, *arguments, logs, **keywords):
            trainer.losses += [logs["loss"]] if "loss" in logs else []

        def on_optimizer_begin(self, *arguments, **keywords):
            for param in trainer.model.parameters():
                grads = (param.grad, getattr(param, "main_grad", None))
                trainer.gradients |= {grad.dtype.name.lower() for grad in grads if grad is not None}

        def on_step_end(self, arguments, state, control, **keywords):
            if len(trainer.losses) > 3:  # no test reads an unbroken run's second checkpoint
                control.should_save = False

    trainer.add_callback(Recorder())
    if optimizer:
        ours = importlib.import_module("paddle_opt_ext")
        use = by_override if overrides else ours.use_in_trainer
        use(trainer, getattr(ours, optimizer), **dict(options))
    return trainer


def by_override(trainer, cls, **options):
    """Does what a subclass does that builds its own optimizer, as sharding requires of it."""

    def create_optimizer(lr_scheduler=None):
        clip = paddle.nn.ClipGradByGlobalNorm(1.0)
        trainer.optimizer = cls.from_model(
            trainer.model, learning_rate=trainer.lr_scheduler, grad_clip=clip, **options
        )

    trainer.create_optimizer = create_optimizer


def train(package, folder, resume=None, **arguments):
    trainer = make_trainer(package, folder, seed=bool(resume), **arguments)
    trainer.train(resume_from_checkpoint=resume and f"{resume}/checkpoint-3")
    weights = {k: p.astype("float32").numpy().tolist() for k, p in trainer.model.named_parameters()}
    optimizer = trainer.optimizer
    wrappers = [type(optimizer).__name__]
    while optimizer := vars(optimizer).get("_inner_opt"):
        wrappers.append(type(optimizer).__name__)
    dtypes = sorted({param.dtype.name.lower() for param in trainer.model.parameters()})
    return {
        "losses": trainer.losses,
        "weights": weights,
        "wrappers": wrappers,
        "dtypes": dtypes,
        "gradients": sorted(trainer.gradients),
    }


if __name__ == "__main__":
    importlib.import_module(f"{sys.argv[1]}.trainer")
    gc.freeze()
    for name, run in json.loads(sys.argv[2]).items():
        try:
            result = train(sys.argv[1], name, **run)
        except Exception:
            result = {"error": traceback.format_exc()}
        Path(f"{name}.{paddle.distributed.get_rank()}.json").write_text(json.dumps(result))
    if RANKS > 1:
        paddle.distributed.barrier()
