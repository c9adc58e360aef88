"""Fine-tunes SmolLM2-135M-Instruct for a few steps on the CPU, with PaddleFormers' Trainer.

Needs an environment of its own: see `make example-trainer`. The model comes from Hugging Face.
"""

import argparse
import json
import pydoc_data.topics
import tempfile
from pathlib import Path

import numpy as np
import paddle
from huggingface_hub import snapshot_download
from paddleformers.trainer import Trainer, TrainingArguments
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM
from tokenizers import Tokenizer

from paddle_opt_ext import AdamWMini, use_in_trainer


def load_model(folder):
    settings = json.loads(Path(folder, "config.json").read_text())
    # The fused operators exist only on the GPU, and the CPU computes in float32.
    settings |= {"fuse_rms_norm": False, "_attn_implementation": "eager", "torch_dtype": "float32"}
    config = LlamaConfig(**settings)
    return LlamaForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype="float32",
        convert_from_hf=True,
        load_checkpoint_format="flex_checkpoint",
    )


def examples_from(text, tokenizer, length=64):
    ids = np.array(tokenizer.encode(text).ids)
    rows = ids[: len(ids) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    return [{"input_ids": row[:-1], "labels": row[1:]} for row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    folder = arguments.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "model.safetensors"])
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    held_out, *data = examples_from(pydoc_data.topics.topics["specialnames"], tokenizer)
    model = load_model(folder)

    @paddle.no_grad()
    def held_out_loss():
        return model(**{key: paddle.to_tensor(ids[None]) for key, ids in held_out.items()})[
            0
        ].item()

    with tempfile.TemporaryDirectory() as output:
        settings = TrainingArguments(
            output,
            device="cpu",
            amp_master_grad=False,
            max_steps=arguments.steps,
            per_device_train_batch_size=1,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer, before = Trainer(model=model, args=settings, train_dataset=data), held_out_loss()
        use_in_trainer(trainer, AdamWMini)
        trainer.train()
    print(*trainer.optimizer.partition_summary().splitlines()[:10], sep="\n")
    print(f"optimizer state: {trainer.optimizer.memory_summary()['total'] / 1e6:.0f} MB")
    print(f"held-out loss: {before:.3f} before, {held_out_loss():.3f} after")


if __name__ == "__main__":
    main()
