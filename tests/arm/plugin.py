"""Makes the ordinary tests of the kernels take GCC's emulated builds for this CPU's instruction sets."""

from unittest import mock

import pytest


def pytest_sessionstart(session):
    # Not at the top: conftest.py must come before the package's first import.
    from arm.bindings import library
    from arm.emulator import CPUS

    patches = [
        mock.patch("accelerate_awq.custom_ops.cpu.build.supported_isas", return_value=list(CPUS)),
        mock.patch("accelerate_awq.custom_ops.devices.cpu.load_library", lambda isa: library(isa, "gcc")),
    ]
    for patch in patches:
        patch.start()
        session.config.add_cleanup(patch.stop)


@pytest.fixture(scope="session")
def x86():
    """This CPU's own library, for an instruction set that every CPU with the integer product has."""
    from accelerate_awq.custom_ops.cpu.build import load_library

    return load_library("avx2")
