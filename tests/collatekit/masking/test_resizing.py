"""Interpolation and padding by size are done for the whole batch, from each sample's own edge."""

import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from .helpers import Net, assert_exact, images

sides = st.integers(1, 24)
sizes = st.lists(st.tuples(sides, sides), min_size=2, max_size=3)
modes = st.sampled_from(
    [{"mode": "nearest"}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}]
)
targets = st.one_of(
    st.tuples(sides, sides).map(lambda size: lambda h, w: {"size": size}),
    st.sampled_from([2, 3, 1.5, (1, 2.5)]).map(lambda f: lambda h, w: {"scale_factor": f}),
    st.just(lambda h, w: {"size": (2 * h + 1, w // 3 + 1)}),
    st.just(lambda h, w: {"size": (w, h)}),
)


@given(sizes, modes, targets, st.sampled_from(["left", "right"]))
def test_interpolation_equals_each_sample_alone(sizes, mode, target, side):
    model = Net(lambda x: F.interpolate(x, **target(*x.shape[2:]), **mode)).double()
    assert_exact(model, images(sizes), side=side)


@given(sizes, st.integers(2, 9), st.sampled_from([0, -1.5]))
def test_padding_by_size_equals_each_sample_alone(sizes, step, value):
    def centre(x):
        rows, columns = -x.size(2) % step, step - x.size(3)  # the columns may be cut
        margins = [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2]
        return F.pad(x, margins, value=value)

    assert_exact(Net(centre).double(), images(sizes))
