"""Small classical test functions, in NumPy, each with its box and its least value."""

import numpy as np
from numpy import cos, exp, pi, sin, sqrt

from jaxswarm import objectives

_HARTMANN_WEIGHTS = np.array([1, 1.2, 3, 3.2])
_HARTMANN = {
    3: (
        [[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]],
        [[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]],
    ),
    6: (
        [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14],
         [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]],
        [[1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991],
         [2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381]],
    ),
}  # fmt: skip
_SHEKEL = np.array(
    [[4] * 4, [1] * 4, [8] * 4, [6] * 4, [3, 7] * 2, [2, 9] * 2, [5, 5, 3, 3], [8, 1] * 2,
     [6, 2] * 2, [7, 3.6] * 2]
)  # fmt: skip
_SHEKEL_FLOORS = np.array([1, 2, 2, 4, 4, 6, 3, 7, 5, 5]) / 10


def hartmann(*x):
    stiffness, centres = map(np.array, _HARTMANN[len(x)])
    return -_HARTMANN_WEIGHTS @ exp(-(stiffness * (np.array(x) - centres / 1e4) ** 2).sum(1))


def shekel(count):
    return lambda *x: -(1 / (((x - _SHEKEL) ** 2).sum(1) + _SHEKEL_FLOORS))[:count].sum()


def goldstein_price(x, y):
    first = 1 + (x + y + 1) ** 2 * (19 - 14 * (x + y) + 3 * (x + y) ** 2)
    return first * (
        30 + (2 * x - 3 * y) ** 2 * (18 - 16 * (2 * x - 3 * y) + 3 * (2 * x - 3 * y) ** 2)
    )


def branin(x, y):
    return (y - 5.1 * (x / 2 / pi) ** 2 + 5 * x / pi - 6) ** 2 + 10 * (1 - 1 / 8 / pi) * cos(x) + 10


def beale(x, y):
    return sum((c - x + x * y**k) ** 2 for k, c in enumerate([1.5, 2.25, 2.625], 1))


def shubert(*x):
    return np.prod([sum(k * cos((k + 1) * each + k) for k in range(1, 6)) for each in x])


def eggholder(x, y):
    return -(y + 47) * sin(sqrt(abs(x / 2 + y + 47))) - x * sin(sqrt(abs(x - y - 47)))


def levy_13(x, y):
    waves = sin(3 * pi * x) ** 2 + (x - 1) ** 2 * (1 + sin(3 * pi * y) ** 2)
    return waves + (y - 1) ** 2 * (1 + sin(2 * pi * y) ** 2)


def michalewicz(*x):
    return -sum(sin(each) * sin(k * each**2 / pi) ** 20 for k, each in enumerate(x, 1))


def colville(a, b, c, d):
    valleys = 100 * (a * a - b) ** 2 + (a - 1) ** 2 + 90 * (c * c - d) ** 2 + (c - 1) ** 2
    return valleys + 10.1 * ((b - 1) ** 2 + (d - 1) ** 2) + 19.8 * (b - 1) * (d - 1)


def of_vector(fun):
    return lambda *x: fun(np.array(x))


# No optimum is at the centre of its box.
CLASSICS = {
    "Branin": (branin, [(-5, 10), (0, 15)], 0.3978874),
    "Goldstein-Price": (goldstein_price, [(-2, 2)] * 2, 3),
    "six-hump camel": (
        lambda x, y: (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + 4 * (y**2 - 1) * y**2,
        [(-5, 5)] * 2,
        -1.0316285,
    ),
    "Beale": (beale, [(-4.5, 4.5)] * 2, 0),
    "Booth": (lambda x, y: (x + 2 * y - 7) ** 2 + (2 * x + y - 5) ** 2, [(-10, 10)] * 2, 0),
    "Himmelblau": (lambda x, y: (x * x + y - 11) ** 2 + (x + y * y - 7) ** 2, [(-5, 5)] * 2, 0),
    "McCormick": (
        lambda x, y: sin(x + y) + (x - y) ** 2 - 1.5 * x + 2.5 * y + 1,
        [(-1.5, 4), (-3, 4)],
        -1.9132230,
    ),
    "Easom": (
        lambda x, y: -cos(x) * cos(y) * exp(-((x - pi) ** 2) - (y - pi) ** 2),
        [(-100, 100)] * 2,
        -1,
    ),
    "Shubert": (shubert, [(-10, 10)] * 2, -186.7309088),
    "Eggholder": (eggholder, [(-512, 512)] * 2, -959.6406627),
    "Holder table": (
        lambda x, y: -abs(sin(x) * cos(y) * exp(abs(1 - np.hypot(x, y) / pi))),
        [(-10, 10)] * 2,
        -19.2085026,
    ),
    "drop wave": (
        lambda x, y: -(1 + cos(12 * np.hypot(x, y))) / ((x * x + y * y) / 2 + 2),
        [(-4, 6)] * 2,
        -1,
    ),
    "Levy 13": (levy_13, [(-10, 10)] * 2, 0),
    "Michalewicz": (michalewicz, [(0, pi)] * 2, -1.8013034),
    "Rosenbrock": (of_vector(objectives.rosenbrock), [(-5, 10)] * 2, 0),
    "Ackley": (of_vector(objectives.ackley), [(-15, 30)] * 2, 0),
    "Griewank": (of_vector(objectives.griewank), [(-50, 70)] * 2, 0),
    "Rastrigin": (of_vector(objectives.rastrigin), [(-4, 6)] * 2, 0),
    "Schwefel": (of_vector(lambda x: -x @ sin(sqrt(abs(x)))), [(-500, 500)] * 2, -837.9657745),
    "Hartmann 3": (hartmann, [(0, 1)] * 3, -3.8627798),
    "Colville": (colville, [(-10, 10)] * 4, 0),
    "Styblinski-Tang": (
        of_vector(lambda x: (x**4 - 16 * x**2 + 5 * x).sum() / 2),
        [(-5, 5)] * 4,
        -156.6646628,
    ),
    "Shekel 5": (shekel(5), [(0, 10)] * 4, -10.1531997),
    "Shekel 10": (shekel(10), [(0, 10)] * 4, -10.5364098),
    "Hartmann 6": (hartmann, [(0, 1)] * 6, -3.3223680),
}
