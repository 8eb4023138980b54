"""Learners to tune on scikit-learn's own data sets, for simulators.py."""

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
from sklearn import (
    datasets,
    linear_model,
    model_selection,
    neighbors,
    pipeline,
    preprocessing,
    svm,
    tree,
)
from sklearn.decomposition import PCA

from jaxswarm import Choice, Float, Int

SCALERS = {
    "standard": preprocessing.StandardScaler,
    "range": preprocessing.MinMaxScaler,
    "none": lambda: None,
}


class Task(NamedTuple):
    data: Any
    space: dict
    learner: Any
    scoring: str

    def error(self, x, seed=0, repeats=1):
        """Over three folds. The search uses seed 0, and its result is scored on others."""
        folds = model_selection.RepeatedKFold(n_splits=3, n_repeats=repeats, random_state=seed)
        with warnings.catch_warnings(action="ignore"):
            scores = model_selection.cross_val_score(
                self.learner(**x), *self.data(), cv=folds, scoring=self.scoring
            )
        return float(-scores.mean() if self.scoring.startswith("neg") else 1 - scores.mean())


@functools.cache
def diabetes():
    return datasets.load_diabetes(return_X_y=True)


@functools.cache
def cancer():
    return datasets.load_breast_cancer(return_X_y=True)


@functools.cache
def digits():
    return tuple(part[:450] for part in datasets.load_digits(return_X_y=True))


def scaled(scaler, *steps):
    return pipeline.make_pipeline(SCALERS[scaler](), *steps)


TASKS = {
    "SVR on diabetes": Task(
        diabetes,
        {
            "C": Float(1e-2, 1e4, log=True),
            "gamma": Float(1e-4, 1e2, log=True),
            "epsilon": Float(1e-2, 1e2, log=True),
            "kernel": Choice(["rbf", "poly", "sigmoid"]),
            "degree": Int(1, 4),
        },
        functools.partial(svm.SVR, max_iter=2000),
        "neg_mean_squared_error",
    ),
    "tree on diabetes": Task(
        diabetes,
        {
            "max_depth": Int(1, 20),
            "min_samples_leaf": Int(1, 100),
            "max_features": Float(0.1, 1),
            "ccp_alpha": Float(1e-2, 1e3, log=True),
            "splitter": Choice(["best", "random"]),
        },
        functools.partial(tree.DecisionTreeRegressor, random_state=0),
        "neg_mean_squared_error",
    ),
    "neighbours on digits": Task(
        digits,
        {
            "scaler": Choice(SCALERS),
            "components": Int(2, 60),
            "whiten": Choice([False, True]),
            "n_neighbors": Int(1, 50),
            "weights": Choice(["uniform", "distance"]),
        },
        lambda scaler, components, whiten, **rest: scaled(
            scaler,
            PCA(components, whiten=whiten, svd_solver="covariance_eigh"),
            neighbors.KNeighborsClassifier(**rest),
        ),
        "accuracy",
    ),
    "SGD on cancer": Task(
        cancer,
        {
            "scaler": Choice(SCALERS),
            "alpha": Float(1e-7, 1, log=True),
            "l1_ratio": Float(0, 1),
            "eta0": Float(1e-5, 1, log=True),
            "max_iter": Int(2, 30),
            "learning_rate": Choice(["constant", "invscaling"]),
        },
        lambda scaler, **rest: scaled(
            scaler,
            linear_model.SGDClassifier(
                "log_loss", penalty="elasticnet", tol=None, random_state=0, **rest
            ),
        ),
        "neg_brier_score",
    ),
}


def with_optuna(task, max_evals, seed):
    """Optuna's default sampler, over the same space."""
    import optuna

    def suggested(trial, name, variable):
        if isinstance(variable, Choice):
            return trial.suggest_categorical(name, variable.labels)
        suggest = trial.suggest_int if isinstance(variable, Int) else trial.suggest_float
        return suggest(name, variable.low, variable.high, log=variable.log)

    def objective(trial):
        return np.nan_to_num(
            task.error({name: suggested(trial, name, v) for name, v in task.space.items()}),
            nan=np.inf,
        )

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, max_evals)
    return study.best_params
