"""A pytest plug-in: with SAMPLE=N, only about every Nth case of each test runs.

It is for runs that repeat the tests on another Paddle, device or build. The choice is fixed, and
every test keeps its first case.
"""

import os
import zlib


def pytest_collection_modifyitems(config, items):
    share = int(os.environ.get("SAMPLE") or 1)
    kept, left_out, seen = [], [], set()
    for item in items:
        test = item.nodeid.partition("[")[0]
        is_kept = test not in seen or zlib.crc32(item.nodeid.encode()) % share == 0
        (kept if is_kept else left_out).append(item)
        seen.add(test)
    items[:] = kept
    config.hook.pytest_deselected(items=left_out)
