"""The parameter shapes of real models, with Linear weights as [in, out]."""


def gpt2():
    """GPT-2 124M: 148 tensors."""
    d = 768
    block = {
        "ln_1": [d],
        "attn.c_attn": [d, 3 * d],
        "attn.c_proj": [d, d],
        "ln_2": [d],
        "mlp.c_fc": [d, 4 * d],
        "mlp.c_proj": [4 * d, d],
    }
    layers = {f"h.{i}.{name}": shape for i in range(12) for name, shape in block.items()}
    shapes = {"wte.weight": [50257, d], "wpe.weight": [1024, d]}
    for name, shape in {**layers, "ln_f": [d]}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes


def llama_1b():
    """Llama 3.2 1B: 146 tensors, 1.24 billion elements."""
    d, keys, hidden = 2048, 512, 8192
    block = {
        "q_proj": [d, d],
        "k_proj": [d, keys],
        "v_proj": [d, keys],
        "o_proj": [d, d],
        "gate_proj": [d, hidden],
        "up_proj": [d, hidden],
        "down_proj": [hidden, d],
        "input_layernorm": [d],
        "post_attention_layernorm": [d],
    }
    layers = {f"layers.{i}.{name}.weight": s for i in range(16) for name, s in block.items()}
    return {"embed_tokens.weight": [128256, d], **layers, "norm.weight": [d]}


def resnet50():
    """161 tensors."""
    convolutions, inputs = [[64, 3, 7, 7]], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            convolutions += [[width, inputs, 1, 1], [width, width, 3, 3], [4 * width, width, 1, 1]]
            convolutions += [[4 * width, inputs, 1, 1]] if block == 0 else []
            inputs = 4 * width
    shapes = {"fc.weight": [2048, 1000], "fc.bias": [1000]}
    for i, shape in enumerate(convolutions):
        shapes |= {f"conv{i}.weight": shape, f"bn{i}.weight": shape[:1], f"bn{i}.bias": shape[:1]}
    return shapes


def lora():
    """Rank 8 on the four attention projections of a 7B Llama: 256 tensors."""
    factors = {"lora_A": [4096, 8], "lora_B": [8, 4096]}
    return {
        f"layers.{i}.{projection}_proj.{factor}": shape
        for i in range(32)
        for projection in "qkvo"
        for factor, shape in factors.items()
    }


def uniform(count, shape):
    return {f"layers.{i}.weight": shape for i in range(count)}


WORKLOADS = {
    "GPT-2 124M": gpt2(),
    "1,000 small": uniform(1000, [32, 32]),
    "ResNet-50": resnet50(),
    "LoRA": lora(),
}
SWEEP = {
    "100 x 65,536": uniform(100, [256, 256]),
    "100 x 655,360": uniform(100, [640, 1024]),
    "1,000 x 65,536": uniform(1000, [256, 256]),
    "10,000 x 1,024": uniform(10000, [32, 32]),
}
