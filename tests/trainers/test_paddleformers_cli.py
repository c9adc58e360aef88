"""The real `paddleformers-cli train` under the launcher, through a save and a resume.

It starts its worker by paddle.distributed.launch, whose store listens on every interface, so it
runs in a network namespace that has only 127.0.0.1.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import second_device
import tokenizers

pytestmark = [pytest.mark.paddleformers, pytest.mark.slow, pytest.mark.timeout(900)]

LAUNCHER = [sys.executable, "-m", "paddle_opt_ext", "run", "--"]
CONFINED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
WORDS = ["<unk>", "<s>", "</s>", *"abcdefghijklm"]
MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "fuse_rms_norm": False,
}
TRAINING = {
    "stage": "SFT",
    "model_name_or_path": "model",
    "continue_training": False,
    "train_dataset_path": "data.jsonl",
    "train_dataset_type": "erniekit",
    "train_dataset_prob": "1.0",
    "eval_dataset_path": "data.jsonl",
    "use_template": False,
    "template_backend": "jinja",
    "num_samples_each_epoch": 64,
    "max_seq_len": 32,
    "do_train": True,
    "do_eval": False,
    "max_steps": 6,
    "save_steps": 3,
    "logging_steps": 1,
    "learning_rate": 0.02,
    "weight_decay": 0.1,
    "adam_epsilon": 1e-5,
    "report_to": "none",
    "disable_tqdm": True,
    # What the CPU needs.
    "device": "cpu",
    "compute_type": "float32",
    "fp16_opt_level": "O1",
    "amp_master_grad": False,
    "gradient_accumulation_steps": 1,
    "_attn_implementation": "eager",
}


def write_inputs(folder):
    (folder / "model").mkdir()
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "model/tokenizer.json"))
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    files = {
        "model/config.json": MODEL,
        "model/tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **special},
        "data.jsonl": {"src": "a b c d", "tgt": "e f g h i j k l m"},
        "train.json": TRAINING,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def losses_of(name, prefix, folder, *overrides):
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(folder),
        "CUDA_VISIBLE_DEVICES": "0",
        "POD_IP": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
    }
    command = ["paddleformers-cli", "train", "train.json", f"output_dir={name}", *overrides]
    done = subprocess.run(
        [*CONFINED, *prefix, *command],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    (folder / f"{name}.log").write_text(done.stdout)
    assert done.returncode == 0, done.stdout[-5000:]
    assert ("paddle_opt_ext: AdamW runs as" in done.stdout) == bool(prefix), done.stdout[-5000:]
    return [float(loss) for loss in re.findall(r"- loss: ([\d.]+)", done.stdout)]


def test_the_command_line_gives_stocks_losses_and_resumes_its_checkpoint(tmp_path):
    write_inputs(tmp_path)
    stock = losses_of("stock", [], tmp_path)
    assert len(stock) == 6 and stock[-1] < 0.8 * stock[0]
    np.testing.assert_allclose(losses_of("launched", LAUNCHER, tmp_path), stock, rtol=1e-4)
    # Without the launcher, a single process cannot load its default checkpoint at all.
    resumed = losses_of("resumed", LAUNCHER, tmp_path, "resume_from_checkpoint=stock/checkpoint-3")
    np.testing.assert_allclose(resumed, stock[-3:], rtol=1e-4)


# A sitecustomize that puts the worker on the simulated device, and logs its gradients' dtype.
ON_DEVICE = """
import functools, os, sys

if "PADDLE_TRAINER_ID" in os.environ:
    sys.path += {path!r}
    import second_device

    second_device.enter()
    import train_llama
    from paddleformers.transformers import LlamaForCausalLM

    own_forward = LlamaForCausalLM.forward

    @functools.wraps(own_forward)
    def forward(model, *arguments, **keywords):
        weight = next(param for param in model.parameters() if not param.stop_gradient)
        print("gradient:", getattr(getattr(weight, "main_grad", weight.grad), "dtype", None))
        with train_llama.computing_in_float32(model):
            return own_forward(model, *arguments, **keywords)

    LlamaForCausalLM.forward = forward
"""


def test_the_command_line_keeps_gradients_in_bfloat16(tmp_path, monkeypatch):
    write_inputs(tmp_path)
    second_device.build()
    here = Path(__file__).parent
    (tmp_path / "sitecustomize.py").write_text(ON_DEVICE.format(path=[str(here), str(here.parent)]))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    defaults = ["device=npu", "compute_type=bf16", "fp16_opt_level=O2", "amp_master_grad=true"]
    losses = {}
    for name in ("float32", "bfloat16"):
        launcher = [*LAUNCHER[:-1], "--grad-format", name, "--"]
        losses[name] = losses_of(
            name, launcher, tmp_path, *defaults, "gradient_accumulation_steps=4", "max_steps=3"
        )
        log = (tmp_path / f"{name}.log").read_text()
        assert set(re.findall(r"gradient: paddle\.(\w+)", log)) == {name}
    assert losses["bfloat16"][-1] < 0.8 * losses["bfloat16"][0]
    np.testing.assert_allclose(losses["bfloat16"], losses["float32"], rtol=0.01)
