"""The real Trainer under tensor or pipeline parallelism: python train_in_parts.py KIND.

The device lacks kernels that Llama needs there, so this trains the model of tests/distributed.
Each rank asserts that bfloat16 gradients give the losses and the gradient norms of float32 ones.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "distributed"))

import model as m
import numpy as np
import paddle
import setups
from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments
from paddleformers.transformers import PretrainedConfig

from paddle_opt_ext import AdamWCustom, use_in_trainer
from paddle_opt_ext.paddle_api.optimizers import innermost


class WithLoss(m.Model):
    def forward(self, input_ids, labels):
        return m.loss_of(super().forward(input_ids), labels)


class FullPrecisionTrainer(Trainer):
    def autocast_smart_context_manager(self):
        """The device computes in nothing smaller than float32."""
        return paddle.amp.auto_cast(enable=False)


def build(kind):
    if kind == "tensor":
        return WithLoss(cut=True)
    model = setups.Pipeline.layers()
    model._prepare_pipeline_inputs_func = lambda batches: [
        [batch[key] for batch in batches] for key in ("input_ids", "labels")
    ]
    return model


def train(kind, grad_format):
    """Returns the losses, the gradient norms, and the dtypes of the gradients."""
    arguments = TrainingArguments(
        grad_format,
        device="npu",
        bf16=True,
        fp16_opt_level="O2",
        max_steps=4,
        save_strategy="no",
        logging_steps=1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        learning_rate=0.02,
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        **{f"{kind}_model_parallel_size": 2},
    )
    model = build(kind)
    model.config, model.get_hardware_flops = PretrainedConfig(), lambda: None
    rows = zip(*(tensor.numpy() for tensor in m.batch(0)))
    data = [{"input_ids": ids, "labels": targets} for ids, targets in rows]
    trainer = FullPrecisionTrainer(model=model, args=arguments, train_dataset=data)
    use_in_trainer(trainer, AdamWCustom, grad_format=grad_format)
    losses, norms, dtypes = [], [], set()

    class Recorder(TrainerCallback):
        def on_optimizer_begin(self, *arguments, **keywords):
            weight = next(param for param in model.parameters() if param.ndim == 2)
            dtypes.add(getattr(weight, "main_grad", weight.grad).dtype.name.lower())

        def on_log(self, *arguments, logs, **keywords):
            if "loss" in logs:
                losses.append(logs["loss"])
                norms.append(innermost(trainer.optimizer).last_step.grad_norm)

    trainer.add_callback(Recorder())
    trainer.train()
    assert dtypes == {grad_format} and losses[-1] < 0.9 * losses[0], (dtypes, losses)
    return losses, norms


if __name__ == "__main__":
    wide, narrow = (train(sys.argv[1], each) for each in ("float32", "bfloat16"))
    print("losses and norms:", wide, narrow)
    np.testing.assert_allclose(narrow, wide, rtol=0.01)
    paddle.distributed.barrier()
