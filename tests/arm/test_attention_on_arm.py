import pytest

from gemmsmith.verify.attention import FAMILY_SIZE
from tests.arm import checks, models
from tests.arm.test_kernels import on


# Every model runs the same NEON code, so one serves for each change.
@pytest.mark.parametrize("model", [on(model, usual=model == models.USUAL[-1]) for model in models.RUNNABLE])
def test_attention(model, on_arm, exhaustive):
    """Each method, in float32 and then in masked bfloat16."""
    report = on_arm(checks.check_attention, range(4 * FAMILY_SIZE) if exhaustive else (0, 12, 21, 33))
    assert report.ok, report
