"""Products recorded from Arm Compute Library."""

from pathlib import Path

import gemmsmith as gs

RECORDINGS = sorted((Path(__file__).parent / "data" / "compute_library").glob("*.npz"))


def compute_library_call(recorded):
    """The operands and options that mean what Compute Library's did."""
    if "alpha" in recorded:
        return (
            recorded["a"],
            recorded["b"],
            {"bias": recorded["c"], "alpha": recorded["alpha"].item(), "beta": recorded["beta"].item()},
        )
    a, b = (gs.Quantized(recorded[name], 1, -recorded[f"{name}_offset"]) for name in "ab")
    if "multiplier" not in recorded:
        return a, b, {"out_dtype": "int32"}
    stage = gs.Requantize.fixed_point(
        recorded["multiplier"],
        recorded["shift"],
        recorded["out_offset"],
        recorded["dst"].dtype,
        bounds=(recorded["min"], recorded["max"]),
    )
    return a, b, {"bias": recorded["bias"], "requantize": stage}
