"""`triton_python_backend_utils` in a unit test."""

import json

import numpy as np
import pytest
import triton_python_backend_utils as pb


def test_a_request_made_by_hand():
    x = pb.Tensor("X", np.zeros((2, 3), np.float32))
    request = pb.InferenceRequest(inputs=[x], requested_output_names=["Y"], parameters={"k": 1})
    assert pb.get_input_tensor_by_name(request, "X") is x
    assert pb.get_input_tensor_by_name(request, "absent") is None
    assert (x.shape(), request.is_cancelled()) == ([2, 3], False)
    assert json.loads(request.parameters()) == {"k": 1}
    with pytest.raises(pb.TritonModelException, match="server is running"):
        request.exec()


def test_a_sender_collects_what_it_is_given():
    sender, response = pb.InferenceRequest().get_response_sender(), pb.InferenceResponse()
    sender.send(response)
    sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    assert sender.sent == [(response, 0), (None, 1)]
    with pytest.raises(pb.TritonModelException, match="closed"):
        sender.send(response)


def test_types_have_tritons_numbers():
    from tritonclient.grpc.model_config_pb2 import DataType

    for name in DataType.keys()[1:]:
        dtype = pb.triton_string_to_numpy(name)
        assert pb.numpy_to_triton_type(dtype) == DataType.Value(name)
        assert np.dtype(pb.triton_to_numpy_type(DataType.Value(name))) == np.dtype(dtype)


def test_bytes_are_serialised_with_their_lengths():
    raw = pb.serialize_byte_tensor(np.array([b"a\0", "é"], object))
    assert raw == b"\2\0\0\0a\0\2\0\0\0\xc3\xa9"
    assert pb.deserialize_bytes_tensor(raw).tolist() == [b"a\0", b"\xc3\xa9"]


def test_dlpack_shares_memory_and_can_be_passed_on():
    array = np.arange(4.0)
    tensor = pb.Tensor.from_dlpack("B", pb.Tensor("A", array).to_dlpack())
    assert np.shares_memory(tensor.as_numpy(), array)
    assert pb.Tensor.from_dlpack("C", tensor.to_dlpack()).as_numpy().tolist() == [0, 1, 2, 3]


def test_logs_are_printed_and_metrics_count(capsys):
    pb.Logger.log_warn("careful")
    assert capsys.readouterr().out == "WARNING: careful\n"
    counter = pb.MetricFamily("offline", "", pb.MetricFamily.COUNTER).Metric()
    counter.increment(2)
    assert counter.value() == 2
    for misuse, words in [
        (lambda: counter.increment(-1), "cannot go down"),
        (lambda: counter.set(1), "has no set"),
        (lambda: pb.MetricFamily("offline", "", pb.MetricFamily.GAUGE).Metric(), "already a"),
        (lambda: pb.MetricFamily("a b", "", pb.MetricFamily.GAUGE), "does not allow"),
        (lambda: pb.MetricFamily("h", "", pb.MetricFamily.HISTOGRAM).Metric(), "needs buckets"),
    ]:
        with pytest.raises(pb.TritonModelException, match=words):
            misuse()
