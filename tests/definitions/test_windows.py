import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graph_ops import GraphOpsError
from graph_ops._schedules.window import Adaptive, Whole
from graph_ops.definitions.windows import AxisWindow, Window
from graph_ops.testing import reference

small = st.integers(1, 7)
paddings = st.tuples(st.integers(0, 6), st.integers(0, 6)) | st.sampled_from(["same_upper", "same_lower"])


def taps_of(axis):
    return [[first + tap * axis.step for tap in range(taps)] for first, taps in map(axis.reach, range(axis.out))]


def check_axis(axis, expected):
    taps = taps_of(axis)
    assert taps == [list(positions) for positions in expected.positions]
    readers = [[output for output in range(axis.out) if position in taps[output]] for position in range(axis.size)]
    assert taps_of(axis.transposed()) == readers
    for each, windows in ((axis, taps), (axis.transposed(), readers)):
        assert max(map(len, windows)) <= each.max_taps()
        for start in range(each.out):
            for length in (1, 3):
                read = [position for window in windows[start : start + length] for position in window]
                assert all(0 <= position - each.origin(start) < each.span(length) for position in read)


@pytest.mark.slow
@settings(max_examples=1500)
@given(st.integers(1, 15), small, small, st.integers(1, 6), paddings, st.booleans())
def test_sliding_axes_and_their_transposes(size, kernel, stride, dilation, padding, ceil_mode):
    pads, fit = ((0, 0), padding) if isinstance(padding, str) else (padding, "ceil" if ceil_mode else "floor")
    window = AxisWindow(kernel, stride, dilation, *pads, fit=fit)
    try:
        expected = reference.sliding(
            size, kernel, stride, dilation, padding.upper() if isinstance(padding, str) else padding, ceil_mode
        )
    except ValueError:
        with pytest.raises(GraphOpsError, match="no window fits"):
            Window((window,)).output_shape([size])
        return
    axis = window.axis(size)
    check_axis(axis, expected)
    assert [axis.count(output, True) for output in range(axis.out)] == [max(n, 1) for n in expected.padded_counts]


def test_adaptive_axes_and_their_transposes():
    for size in range(1, 13):
        check_axis(Whole(size), reference.adaptive(size, 1))
        for out in range(1, 13):
            check_axis(Adaptive(size, out, out > size), reference.adaptive(size, out))
