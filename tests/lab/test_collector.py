import gc

import pytest

from workbench._lab.collector import no_full_collections


def test_full_collections_wait_for_the_last_holder_even_after_an_error():
    before = gc.get_threshold()
    with pytest.raises(KeyError), no_full_collections():
        with no_full_collections():
            pass
        young, middle, full = gc.get_threshold()
        raise KeyError
    assert (young, middle) == before[:2]
    assert full > 10**9
    assert gc.get_threshold() == before
