"""Counting Paddle's ops with its own profiler."""

import paddle


def ops_issued_by(work):
    """Returns the names of the ops that the call issues."""
    with paddle.profiler.Profiler(
        targets=[paddle.profiler.ProfilerTarget.CPU], on_trace_ready=lambda _: None
    ) as profiler:
        work()
    names, nodes = [], list(profiler.profiler_result.get_data().values())
    while nodes:
        node = nodes.pop()
        nodes += node.children_node
        if node.type == paddle.profiler.TracerEventType.Operator:
            names.append(node.name)
    return names
