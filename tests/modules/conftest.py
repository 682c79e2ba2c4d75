import pytest
import torch


@pytest.fixture(autouse=True)
def _inference(quick):
    with torch.no_grad():
        yield
