import pytest
import torch

from tests.cuda import standin

collect_ignore_glob = [] if standin.LOADED else ["test_*.py"]  # make test-cuda loads it


@pytest.fixture(scope="session")
def _warm():
    """The first fit loads much code."""
    from tests.cuda.runs import Model, loader, train

    train(Model(0), loader(3))


@pytest.fixture(autouse=True)
def _steady(_warm):
    """On a crowded machine, waking autograd's device thread takes milliseconds. tests/gpu keeps that thread."""
    with torch.autograd.set_multithreading_enabled(False):
        yield
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.default_stream())
