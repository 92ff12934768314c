import os

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # a waiting thread would spin on another worker's core

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

from hypothesis import HealthCheck, settings
from transformers.utils import logging

from support.devices import mend_interpreter
from support.models import Sample

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
logging.disable_progress_bar()
mend_interpreter()


def pytest_addoption(parser):
    parser.addoption("--every-interrupt", action="store_true", help="send SIGINT at every place, not at a sample")


def pytest_configure(config):
    # Not in pyproject.toml: pytest would import the package, and with it Triton, before this file runs.
    config.addinivalue_line("filterwarnings", "error::accelerate_awq.custom_ops.runtime.notices.FallbackWarning")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA or ROCm device")


@pytest.fixture(scope="session")
def qwen():
    """A sample whose accelerated float32 model is shared, so tests must leave it as they found it."""
    return Sample("qwen2-gemm")


@pytest.fixture
def fresh_dynamo():
    """For tests that call torch.compile on transformers' own functions, which share one limit on recompiles."""
    with torch._dynamo.config.patch(recompile_limit=256):
        yield


@pytest.fixture
def moved_names():
    """For a test that takes one of transformers' private names away. Later tests are not told of it."""
    from accelerate_awq.custom_ops.runtime import fallback_log
    from accelerate_awq.model_patches import hf_compat

    yield
    fallback_log.clear(hf_compat)
