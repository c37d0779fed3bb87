import pickle

from gemmsmith.core.dtypes import BY_NAME


def test_every_type_pickles_as_itself():
    assert all(pickle.loads(pickle.dumps(dtype)) is dtype for dtype in BY_NAME.values())
