from tests.cuda.conftest import card, emulated, triton  # noqa: F401
from tests.opencl.conftest import pretend, queue  # noqa: F401
