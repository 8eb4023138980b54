import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import jaxswarm
from jaxswarm import objectives, plot
from jaxswarm.running.result import Timeline

BOX = [(-1, 3), (-2, 2)]


@pytest.fixture
def ax():
    return Figure(figsize=(3, 2), dpi=40).add_subplot()


def batch(history, choice=-1):
    history = np.array(history, float)
    nfev = np.broadcast_to([10, 20, 30], history.shape)
    timeline = Timeline(nfev, nfev // 10, np.broadcast_to(choice, history.shape))
    return jaxswarm.Result(*[None] * 8, history=history, timeline=timeline)


def test_convergence_draws_the_median_and_band_of_the_error(ax):
    result = batch([[np.inf, 101, 2], [np.inf, 201, 3], [np.inf, 401, 9]])
    plot.convergence({"_a $b^$": result}, optimum=1, quantiles=(0, 1), ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_data(), [[10, 20, 30], [np.nan, 200, 2]])
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {100, 400, 1, 8}
    assert ax.get_yscale() == "log"
    assert len(ax.get_legend().get_texts()) == 1
    ax.figure.draw_without_rendering()  # would fail if the label were read as mathematics


@pytest.mark.parametrize(("last", "scale"), [(0, "symlog"), (-5, "linear")])
def test_convergence_keeps_zero_and_negative_values_in_view(ax, last, scale):
    plot.convergence(batch([100, 1e-3, last]), ax=ax)
    assert ax.get_yscale() == scale
    assert ax.get_ylim()[0] < last


def test_choices_stack_the_share_of_searches(ax):
    policy = jaxswarm.TopologySwitch()
    chosen = [[0, 0, 2], [0, 1, 2], [0, 1, 2], [1, 1, 2]]
    plot.choices(batch(np.ones((4, 3)), chosen), policy, ax=ax)
    assert tuple(text.get_text() for text in ax.get_legend().get_texts()) == policy.choices
    first = ax.collections[0].get_paths()[0]
    probes = [(5, 0.7), (5, 0.8), (15, 0.2), (15, 0.3), (25, 0.1)]
    assert first.contains_points(probes).tolist() == [True, False, True, False, False]


def test_swarm_shows_the_search_that_minimize_makes(ax):
    options = {"policy": jaxswarm.PSO(n_particles=8), "max_evals": 44, "seed": 3, "jit": False}
    plot.swarm(objectives.sphere, BOX, ax=ax, **options)
    everything, latest, best = (marks.get_offsets() for marks in ax.collections[-3:])
    assert (len(everything), len(latest)) == (44, 4)
    np.testing.assert_allclose(best[0], jaxswarm.minimize(objectives.sphere, BOX, **options).x)
    assert [ax.get_xlim(), ax.get_ylim()] == BOX


def test_animation_has_a_frame_for_each_step(ax, tmp_path):
    policy = jaxswarm.PSO(n_particles=8)
    film = plot.animation(
        lambda x, c: x @ x - c, BOX, args=(1,), policy=policy, max_evals=24, ax=ax
    )
    film.save(tmp_path / "swarm.gif", writer="pillow")
    with Image.open(tmp_path / "swarm.gif") as image:
        assert image.n_frames == 3


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="history=True"):
        plot.convergence(jaxswarm.Result(*[None] * 8))
    with pytest.raises(ValueError, match="quantiles"):
        plot.convergence(batch([3, 2, 1]), quantiles=(25, 75))
    with pytest.raises(ValueError, match="makes choices"):
        plot.choices(batch([3, 2, 1]), "pso")
    with pytest.raises(ValueError, match="two variables"):
        plot.swarm(objectives.sphere, [(0, 1)] * 3)


def test_a_drawn_search_is_in_float64_too(ax):
    box = [(1e9, 1e9 + 2)] * 2
    plot.swarm(lambda x: abs(x - 1e9 - 1).sum(), box, policy="pso", max_evals=400, ax=ax)
    assert float(ax.get_title().split()[-1]) < 0.01
