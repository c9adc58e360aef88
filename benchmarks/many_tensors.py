"""Shows that building, stepping, saving and loading cost time in proportion to the tensors."""

import io
import time

import paddle

from paddle_opt_ext import AdamWCustom


def seconds_for(count):
    params = [paddle.base.framework.EagerParamBase([4], "float32") for _ in range(count)]
    for param in params:
        start = paddle.ones([4])
        param.get_tensor()._share_data_with(start.get_tensor())
        param.grad = paddle.ones([4])
    times, file = [time.perf_counter()], io.BytesIO()
    optimizer = AdamWCustom(parameters=params)
    times.append(time.perf_counter())
    optimizer.step()
    optimizer.step()
    times.append(time.perf_counter())
    paddle.save(optimizer.state_dict(), file)
    times.append(time.perf_counter())
    file.seek(0)
    optimizer.set_state_dict(paddle.load(file))
    times.append(time.perf_counter())
    return [end - start for start, end in zip(times, times[1:])]


paddle.set_device("cpu")
print(f"{'seconds':10}{'10,000':>8}{'100,000':>9}{'ratio':>7}")
names = ("construct", "two steps", "save", "load")
for name, few, many in zip(names, seconds_for(10_000), seconds_for(100_000)):
    print(f"{name:10}{few:8.2f}{many:9.2f}{many / few:7.1f}")
