"""A small Llama-style language model over bytes, and text to train it on."""

import pydoc_data.topics
from pathlib import Path

import numpy as np
import paddle
from paddle import nn


def read_text(path=None):
    """The bytes of a file, or by default of Python's own help topics: (training, held out)."""
    if path is None:
        data = "\n".join(pydoc_data.topics.topics.values()).encode()
    else:
        data = Path(path).read_bytes()
    pages = np.frombuffer(data, "uint8")[: len(data) // 1024 * 1024].reshape(-1, 1024)
    if len(pages) < 10:
        raise ValueError(f"the text has {len(data)} bytes, and at least 10,240 are needed")
    # Every tenth page, so that both parts cover the whole text.
    held_out = np.arange(len(pages)) % 10 == 9
    return pages[~held_out].reshape(-1), pages[held_out].reshape(-1)


def windows(text, starts, length):
    return paddle.to_tensor(text[starts[:, None] + np.arange(length + 1)].astype("int64"))


def float32(weight):
    """Weights may be kept in half precision, which Paddle cannot compute in on the CPU."""
    return weight if weight.dtype == paddle.float32 else weight.astype("float32")


class Linear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, nn.initializer.Normal(std=0.02), bias_attr=False)

    def forward(self, x):
        return x @ float32(self.weight)


class RMSNorm(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1))

    def forward(self, x):
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * float32(self.weight)


class Attention(nn.Layer):
    """Causal grouped-query attention with rotary positions."""

    def __init__(self, width, length, num_heads=4, num_key_value_heads=2):
        super().__init__()
        self.num_heads, self.num_key_value_heads = num_heads, num_key_value_heads
        self.head_dim = size = width // num_heads
        self.q_proj, self.o_proj = Linear(width, width), Linear(width, width)
        self.k_proj = Linear(width, num_key_value_heads * size)
        self.v_proj = Linear(width, num_key_value_heads * size)
        angles = np.outer(np.arange(length), np.tile(10000 ** -(np.arange(0, size, 2) / size), 2))
        quarter_turn = np.eye(size, k=size // 2) - np.eye(size, k=-size // 2)
        mask = np.tile(
            np.triu(np.full((length, length), -1e9), 1), (num_heads // num_key_value_heads, 1)
        )
        arrays = (np.cos(angles), np.sin(angles), quarter_turn, mask)
        self.constants = tuple(paddle.to_tensor(array.astype("float32")) for array in arrays)

    def forward(self, x):
        cos, sin, quarter_turn, mask = self.constants
        batch, length, width = x.shape
        q, k, v = (
            projection(x).reshape([batch, length, -1, self.head_dim]).transpose([0, 2, 1, 3])
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = (t * cos + (t @ quarter_turn) * sin for t in (q, k))
        q = q.reshape([batch, self.num_key_value_heads, -1, self.head_dim]) * self.head_dim**-0.5
        mixed = nn.functional.softmax(paddle.matmul(q, k, transpose_y=True) + mask) @ v
        mixed = mixed.reshape([batch, self.num_heads, length, -1]).transpose([0, 2, 1, 3])
        return self.o_proj(mixed.reshape([batch, length, width]))


class Block(nn.Layer):
    def __init__(self, width, length):
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(width), Attention(width, length)
        self.mlp_norm, self.down_proj = RMSNorm(width), Linear(3 * width, width)
        self.gate_proj, self.up_proj = Linear(width, 3 * width), Linear(width, 3 * width)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        h = self.mlp_norm(x)
        return x + self.down_proj(nn.functional.silu(self.gate_proj(h)) * self.up_proj(h))


class LanguageModel(nn.Layer):
    def __init__(self, width, depth, length):
        super().__init__()
        self.length = length
        self.embed_tokens = nn.Embedding(256, width, weight_attr=nn.initializer.Normal(std=0.02))
        self.layers = nn.Sequential(*(Block(width, length) for _ in range(depth)))
        self.norm, self.lm_head = RMSNorm(width), Linear(width, 256)

    def forward(self, tokens):
        """The loss, in nats a byte, of predicting each token from those before it."""
        x = nn.functional.embedding(tokens[:, :-1], float32(self.embed_tokens.weight))
        logits = self.lm_head(self.norm(self.layers(x)))
        return nn.functional.cross_entropy(logits.reshape([-1, 256]), tokens[:, 1:].reshape([-1]))

    def random_batch(self, text, size, random):
        return windows(text, random.integers(0, len(text) - self.length, size), self.length)

    @paddle.no_grad()
    def loss_on(self, text, most=512):
        count = min(most, len(text) // (self.length + 1))
        starts = np.linspace(0, len(text) - self.length - 1, count).astype(int)
        parts = np.array_split(starts, -(-count // 64))
        return sum(self(windows(text, p, self.length)).item() * len(p) for p in parts) / count


def schedule(peak, steps):
    """A warm-up over a tenth of the steps, then a cosine down to a tenth of the peak."""
    warmup = max(1, steps // 10)
    cosine = paddle.optimizer.lr.CosineAnnealingDecay(peak, max(1, steps - warmup), peak / 10)
    return paddle.optimizer.lr.LinearWarmup(cosine, warmup, peak / warmup / 2, peak)
