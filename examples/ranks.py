"""Starts a script on several ranks that meet on 127.0.0.1, by default on the CPU over gloo."""

import contextlib
import os
import socket
import subprocess
import sys
import time


def _free_endpoints(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def launch(*arguments, ranks=2, timeout=200, environment=None, **popen_options):
    """Runs Python with those arguments on each rank, and returns the exit codes.

    When one rank fails or time runs out, the others are ended.
    """
    master, *endpoints = _free_endpoints(1 + ranks)
    shared = {
        **os.environ,
        "PADDLE_MASTER": master,
        "PADDLE_TRAINERS_NUM": str(ranks),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        **(environment or {}),
    }
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={
                **shared,
                **dict.fromkeys(["PADDLE_TRAINER_ID", "PADDLE_RANK_IN_NODE"], str(rank)),
                "PADDLE_CURRENT_ENDPOINT": endpoint,
            },
            **popen_options,
        )
        for rank, endpoint in enumerate(endpoints)
    ]
    try:
        deadline, codes = time.monotonic() + timeout, [None]
        while None in codes and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
            codes = [process.poll() for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.wait() for process in processes]
