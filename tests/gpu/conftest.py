import pytest

import gpus


def pytest_collection():
    if not gpus.count():
        raise pytest.UsageError(gpus.MISSING)
