"""Usage: train.py OUTPUT RESUME WORDS... Trains with Paddle's AdamW, and saves halfway."""

import json
import sys
from pathlib import Path

import paddle

output, resume, *words = sys.argv[1:]
paddle.seed(0)
model = paddle.nn.Sequential(paddle.nn.Linear(8, 16), paddle.nn.Tanh(), paddle.nn.Linear(16, 1))
optimizer = paddle.optimizer.AdamW(0.03, parameters=model.parameters(), weight_decay=0.3)
inputs, targets = paddle.randn([32, 8]), paddle.randn([32, 1])
if resume:
    model.set_state_dict(paddle.load(f"{resume}/model.pdparams"))
    optimizer.set_state_dict(paddle.load(f"{resume}/model.pdopt"))

losses = []
for step in range(4 if resume else 0, 8):
    loss = paddle.nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    losses.append(loss.item())
    if step == 3:
        paddle.save(model.state_dict(), f"{output}/model.pdparams")
        paddle.save(optimizer.state_dict(), f"{output}/model.pdopt")
Path(output).mkdir(exist_ok=True)
Path(output, "result.json").write_text(json.dumps({"losses": losses, "words": words}))
