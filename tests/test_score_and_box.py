import jax
import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxswarm.core.score import Score
from jaxswarm.problem.bounds import read_bounds
from jaxswarm.problem.boxes import make_box
from jaxswarm.problem.precision import round_inward

N = 6
FLOAT32 = np.dtype(np.float32)
values = arrays(np.float32, N, elements=st.sampled_from([-3, -0.0, 0, 1, 2.5, np.inf]))
violations = arrays(np.float32, N, elements=st.sampled_from([0, 0, 0.5, 2]))
anything = arrays(np.float32, (1, N), elements=st.floats(width=32))
nearby = arrays(np.float32, (1, N), elements=st.floats(-100, 100, width=32))
lows, widths = st.floats(-50, 50), st.floats(1, 50)


@jax.jit
def ranked(score):
    return score.ranks(), score.argbest(), score[:, None].beats(score[None, :])


@jax.jit
def seen(box, points):
    return box.snap(box.confine(points))


def box_of(low, high, integral=False, periodic=False):
    return make_box(read_bounds([(low, high)]), integral, periodic, FLOAT32)


@given(values, st.none() | violations)
def test_scores_rank_as_python_sorts_violation_then_value(value, violation):
    keys = list(zip(np.zeros(N) if violation is None else violation, value, strict=True))
    order = sorted(range(N), key=keys.__getitem__)
    ranks, best, beats = ranked(Score(value, violation))
    assert np.argsort(np.asarray(ranks)).tolist() == order
    assert best == order[0]
    assert beats.tolist() == [[a < b for b in keys] for a in keys]


@given(lows, widths, st.booleans(), st.booleans(), anything)
def test_any_point_lands_within_the_bounds_as_written(low, width, integral, periodic, points):
    assume(not integral or np.ceil(low) <= low + width)
    landed = np.asarray(seen(box_of(low, low + width, integral, periodic), points), np.float64)
    assert ((low <= landed) & (landed <= low + width)).all()
    assert not integral or (landed % 1 == 0).all()


@given(lows, widths, nearby)
def test_walls_clip_and_leave_the_inside_alone(low, width, points):
    box = box_of(low, low + width)
    np.testing.assert_allclose(seen(box, points), np.clip(points, box.least, box.most), atol=1e-37)


@given(lows, widths, nearby, nearby)
def test_periodic_variables_move_by_whole_turns_the_short_way(low, width, to, start):
    box = box_of(low, low + width, periodic=True)
    step = np.asarray(jax.jit(type(box).difference)(box, to, start))
    assert abs(step).max() <= width / 2 + 1e-4
    for turns in ((step - (to - start)) / width, (np.asarray(seen(box, to)) - to) / width):
        np.testing.assert_allclose(turns, np.round(turns), atol=2e-3)


def test_every_whole_number_has_an_equal_share_of_the_range():
    box = box_of(-1.2, 2.9, integral=True)
    even = np.asarray(box.lower + box.width * (np.arange(400, dtype=np.float32) + 0.5) / 400)
    numbers, counts = np.unique(np.asarray(seen(box, even)), return_counts=True)
    assert (numbers.tolist(), counts.tolist()) == ([-1, 0, 1, 2], [100] * 4)


@given(st.floats(-1e30, 1e30), st.floats(-1e30, 1e30))
def test_limits_round_to_the_nearest_float32_inside(low, high):
    assume(low < high)
    least, most = (side[0] for side in round_inward(np.array([low]), np.array([high]), FLOAT32))
    assert low <= float(least)
    assert float(most) <= high
    if min(abs(low), abs(high)) > 1e-37:
        assert float(np.nextafter(least, -np.inf)) < low
        assert float(np.nextafter(most, np.inf)) > high
