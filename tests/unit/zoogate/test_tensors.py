import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from zoogate.tensors import serialize_with_data
from zoogate.v1 import gateway_pb2 as pb


@given(st.integers(1, 40_000), st.sampled_from([1, 2]))
@example(127, 1)
@example(128, 1)
@example(2**21, 1)
def test_appended_data_parses_as_the_field_that_protobuf_sets(length, stride):
    array = np.random.default_rng(length).integers(256, size=length * stride, dtype=np.uint8)[::stride]
    request = pb.GradientsRequest(query=pb.Query(model="m", images=pb.Tensor(shape=[length]), samples=[3]), draws=2)
    payload = serialize_with_data(request, (1, 3, 3), array)
    request.query.images.data = array.tobytes()
    assert pb.GradientsRequest.FromString(payload) == request
