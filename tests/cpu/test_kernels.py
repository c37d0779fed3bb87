"""Every row of this CPU's table, and random cases, against the reference."""

import pytest

import gemmsmith as gs
from gemmsmith.verify import check_kernel, check_random
from gemmsmith.verify.sampling import FAMILY_SIZE


@pytest.mark.parametrize("kernel", gs.kernels(), ids=lambda kernel: kernel.name)
def test_kernel_does_all_that_it_declares(kernel, exhaustive):
    report = check_kernel(kernel, level="full" if exhaustive else "quick")
    assert report.ok, report


@pytest.mark.parametrize("part", range(4))
def test_random_cases(part, exhaustive, threads):
    threads(1 + part)
    count = FAMILY_SIZE * (200 if exhaustive else 8)
    report = check_random(range(part * count, (part + 1) * count))
    assert report.ok, report
