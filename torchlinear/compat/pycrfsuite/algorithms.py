"""CRFsuite's five training algorithms and their parameters, as options of the `Trainer`."""

from collections.abc import Mapping
from typing import Any

from torchlinear.compat.pycrfsuite.parameters import DEFAULTS, algorithm_name, keyword
from torchlinear.training.solvers.base import Solver
from torchlinear.training.solvers.l2sgd import L2SGD
from torchlinear.training.solvers.lbfgs import LBFGS
from torchlinear.training.solvers.online import AROW, PassiveAggressive, Perceptron
from torchlinear.training.solvers.options import at_least, whole

_LINE_SEARCHES = ("MoreThuente", "Backtracking", "StrongBacktracking")

# For each algorithm, the parameters that become an argument of its solver, and that argument's name.
_KEYWORDS: dict[str, dict[str, str]] = {
    "lbfgs": {"num_memories": "memory"},
    "l2sgd": {
        "period": "period",
        "delta": "tolerance",
        "calibration_eta": "rate",
        "calibration_rate": "factor",
        "calibration_samples": "samples",
        "calibration_candidates": "candidates",
        "calibration_max_trials": "trials",
    },
    "ap": {"epsilon": "tolerance"},
    "pa": {
        "epsilon": "tolerance",
        "pa_type": "variant",
        "c": "c",
        "error_sensitive": "error_sensitive",
        "averaging": "average",
    },
    "arow": {"epsilon": "tolerance", "variance": "variance", "gamma": "gamma"},
}
_PARAMETERS = {keyword(name) for defaults in DEFAULTS.values() for name in defaults}


def trainer_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The `solver`, `l1`, `l2` and `max_iter` for the parameters that `training` takes."""
    algorithm = algorithm_name(parameters["algorithm"])
    defaults = {keyword(name): value for name, value in DEFAULTS[algorithm].items()}
    given = {name: value for name, value in parameters.items() if name in _PARAMETERS and value is not None}
    if foreign := [name for name in given if name not in defaults]:
        raise ValueError(f"the algorithm {algorithm!r} has no parameter {foreign[0]}; it has {', '.join(defaults)}")
    try:
        solver = _solver(algorithm, given)
    except ValueError as error:
        raise ValueError(f"the algorithm {algorithm!r} cannot use {given}: {error}") from None
    limit = given.get("max_iterations")
    if limit is None or (limit == 0 and algorithm == "lbfgs"):
        limit = defaults["max_iterations"]
    return {
        "solver": solver,
        "l1": at_least("c1", given.get("c1", 0.0), 0),
        "l2": at_least("c2", given.get("c2", defaults.get("c2", 0.0)), 0),
        "max_iter": whole("max_iterations", int(limit) if isinstance(limit, float) and limit.is_integer() else limit),
    }


def _solver(algorithm: str, given: Mapping[str, Any]) -> Solver:
    keywords = {argument: given[name] for name, argument in _KEYWORDS[algorithm].items() if name in given}
    if algorithm == "l2sgd":
        return L2SGD(**{"tolerance": DEFAULTS["l2sgd"]["delta"], **keywords})
    if algorithm != "lbfgs":
        solver: Solver = {"ap": Perceptron, "pa": PassiveAggressive, "arow": AROW}[algorithm](**keywords)
        return solver
    if given.get("linesearch", _LINE_SEARCHES[0]) not in _LINE_SEARCHES:
        raise ValueError(f"linesearch must be one of {', '.join(_LINE_SEARCHES)}")
    at_least("epsilon", given.get("epsilon", 0), 0)
    if "delta" in given or "period" in given:
        # Falling by delta in ten iterations leaves about delta to go, which is what LBFGS's tolerance measures.
        period = whole("period", given.get("period", 10), 0)
        keywords["tolerance"] = min(0.5, at_least("delta", given.get("delta", 1e-5), 0) * 10 / period) if period else 0
    return LBFGS(**keywords)
