import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Flex checkpoints collect garbage often, and would walk all of Paddle each time."""
    gc.freeze()
    yield
    gc.unfreeze()
