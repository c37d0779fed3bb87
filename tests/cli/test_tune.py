import pytest

import gemmsmith as gs


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--device cpu", "CPU needs none"),
        ("--device opencl:99", "opencl"),
        ("--device cuda:99", "cuda"),
        ("--budget 0", "--budget"),
        ("12x12", "MxNxK"),
    ],
)
def test_bad_input(command, words, cause):
    outcome = command("tune", *words.split())
    outcome.assert_refused()
    assert cause.lower() in outcome.err.lower()


def test_a_machine_without_a_gpu_is_told_so(command, monkeypatch):
    monkeypatch.setattr(gs, "devices", lambda: ["cpu"])
    command("tune").assert_refused("no OpenCL or CUDA device")
