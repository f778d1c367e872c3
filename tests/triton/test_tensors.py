"""Tensors as bytes on the wire."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import serialize_byte_tensor

from workbench._base.errors import RequestError
from workbench._triton.tensors import DTYPES, from_raw, raw_view, split_bytes, to_raw


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([b"", b"\0", b"\0\0\0\0", b"\1\0\0\0a", b"text"]), min_size=1))
def test_strings_are_read_only_up_to_the_end_of_an_element(items):
    array = np.array(items, object)
    raw = to_raw(array)
    assert raw == serialize_byte_tensor(array).item()
    assert from_raw("x", "BYTES", [len(items)], memoryview(raw)).tolist() == items
    ends = np.cumsum([0, *(4 + len(item) for item in items)]).tolist()
    for size in range(len(raw)):
        if size in ends:
            assert split_bytes("x", raw[:size]) == items[: ends.index(size)]
        else:
            whole = np.searchsorted(ends, size) - 1
            with pytest.raises(RequestError, match=f"element {whole} of .* is cut off"):
                split_bytes("x", raw[:size])
    with pytest.raises(RequestError, match="its data has more"):
        from_raw("x", "BYTES", [len(items) - 1], raw)


@pytest.mark.parametrize("datatype", ["BOOL", "BF16", "INT64"])
def test_a_large_view_has_its_elements_in_order(datatype):
    array = np.arange(300 * 400).reshape(300, 400).astype(DTYPES[datatype])
    for each in (array, array.T, array[::-1, ::2], array.ravel()[::2]):
        view = raw_view(each)
        assert (len(view), bytes(view)) == (each.nbytes, each.tobytes())
