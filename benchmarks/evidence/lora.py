"""Does a LoRA fine-tuning keep AdamW's loss under the launcher's `--muon`?

Needs PaddleFormers. The model comes from Hugging Face.
"""

import contextlib
import io
import pydoc_data.topics
import types

import numpy as np
import paddle
import study
from finetune_smollm2 import examples_from, load_model
from huggingface_hub import snapshot_download
from paddleformers.peft import LoRAConfig, LoRAModel
from tokenizers import Tokenizer

import paddle_opt_ext

HELD_OUT = 8  # rows of 64 tokens


def adamw(params, rate):
    return paddle.optimizer.AdamW(rate, parameters=params)


def under_muon(params, rate):
    with paddle_opt_ext.install(muon=True), contextlib.redirect_stderr(io.StringIO()):
        return adamw(params, rate)


def adapters_to_muon(params, rate):
    orders = {param.name: types.SimpleNamespace(use_muon=True) for param in params}
    return paddle_opt_ext.Muon(rate, params, muon_param_info_map=orders)


CONTENDERS = {"AdamW": adamw, "--muon": under_muon, "Muon on the adapters": adapters_to_muon}


def loss_on(model, rows):
    batch = {key: paddle.to_tensor(np.stack([row[key] for row in rows])) for key in rows[0]}
    return model(**batch)[0]


def main():
    arguments = study.arguments(
        __doc__, model="HuggingFaceTB/SmolLM2-135M-Instruct", steps=30, rate=0.001
    )
    folder = snapshot_download(arguments.model, allow_patterns=["*.json", "model.safetensors"])
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    rows = examples_from(pydoc_data.topics.topics["specialnames"], tokenizer)
    rows = [rows[at] for at in np.random.default_rng(0).permutation(len(rows))]
    held_out, data = rows[:HELD_OUT], rows[HELD_OUT:]

    paddle.seed(0)
    config = LoRAConfig(target_modules=[".*self_attn.*_proj"], r=8, lora_alpha=16, dtype="float32")
    model = LoRAModel(load_model(folder), config)
    model.mark_only_lora_as_trainable()
    params = [param for param in model.parameters() if not param.stop_gradient]
    start = [param.numpy().copy() for param in params]

    @paddle.no_grad()
    def held_out_loss():
        return f"{loss_on(model, held_out).item():.3f}"

    table = [["before", held_out_loss()]]
    for name, build in CONTENDERS.items():
        for param, values in zip(params, start):
            param.set_value(values)
        optimizer = build(params, arguments.rate)
        for step in range(arguments.steps):
            loss_on(model, [data[step % len(data)]]).backward()
            optimizer.step()
            optimizer.clear_grad()
        table.append([name, held_out_loss()])
    study.print_table(["", "held-out loss"], table)


if __name__ == "__main__":
    main()
