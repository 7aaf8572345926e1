"""CRFsuite's five training algorithms, and the names and defaults of their parameters."""

from typing import Any

_LONG_NAMES = {"averaged-perceptron": "ap", "passive-aggressive": "pa"}
_FEATURES = {"feature.minfreq": 0.0, "feature.possible_states": False, "feature.possible_transitions": False}
_ONLINE = {"max_iterations": 100, "epsilon": 0.0}

# A default also gives the type of its parameter.
DEFAULTS: dict[str, dict[str, Any]] = {
    "lbfgs": {
        **_FEATURES,
        "c1": 0.0,
        "c2": 1.0,
        "max_iterations": 2**31 - 1,
        "num_memories": 6,
        "epsilon": 1e-5,
        "period": 10,
        "delta": 1e-5,
        "linesearch": "MoreThuente",
        "max_linesearch": 20,
    },
    "l2sgd": {
        **_FEATURES,
        "c2": 1.0,
        "max_iterations": 1000,
        "period": 10,
        "delta": 1e-6,
        "calibration.eta": 0.1,
        "calibration.rate": 2.0,
        "calibration.samples": 1000,
        "calibration.candidates": 10,
        "calibration.max_trials": 20,
    },
    "ap": {**_FEATURES, **_ONLINE},
    "pa": {**_FEATURES, "type": 1, "c": 1.0, "error_sensitive": True, "averaging": True, **_ONLINE},
    "arow": {**_FEATURES, "variance": 1.0, "gamma": 1.0, **_ONLINE},
}

HELP = {
    "feature.minfreq": "A pair of attribute and label gets a weight only if its values sum to at least this.",
    "feature.possible_states": "Also give weights to the pairs of attribute and label that training never shows.",
    "feature.possible_transitions": "Also give weights to the pairs of labels that training never shows.",
    "c1": "The strength of the L1 penalty.",
    "c2": "The strength of the L2 penalty.",
    "max_iterations": "The most iterations, or passes over the data.",
    "num_memories": "How many earlier steps L-BFGS remembers.",
    "epsilon": "Stop when the gradient (lbfgs) or the mean loss (ap, pa, arow) is this small.",
    "period": "The number of iterations over which `delta` is measured.",
    "delta": "Stop when the objective falls by less than this share in `period` iterations.",
    "linesearch": "Accepted, with no effect: there is one line search.",
    "max_linesearch": "Accepted, with no effect.",
    "calibration.eta": "The learning rate that is tried first.",
    "calibration.rate": "The factor between one learning rate that is tried and the next.",
    "calibration.samples": "The number of sequences on which learning rates are tried.",
    "calibration.candidates": "How many learning rates that lower the loss to find.",
    "calibration.max_trials": "The most learning rates to try.",
    "type": "The variant of passive-aggressive: 0 has no slack, 1 linear slack, 2 quadratic slack.",
    "c": "How aggressive the updates of types 1 and 2 are.",
    "error_sensitive": "Ask for a margin that grows with the number of wrong labels.",
    "averaging": "Keep the average of the weights over all updates.",
    "variance": "The variance that every weight has at first.",
    "gamma": "How little an update may change the weights: a larger value gives smaller steps.",
}

_KEYWORDS = {
    "feature.minfreq": "min_freq",
    "feature.possible_states": "all_possible_states",
    "feature.possible_transitions": "all_possible_transitions",
    "type": "pa_type",
}


def keyword(name: str) -> str:
    """A parameter's name as an argument of sklearn-crfsuite's `CRF`, which is the name that `training` reads."""
    return _KEYWORDS.get(name, name.replace(".", "_"))


def algorithm_name(given: object) -> str:
    """The short name of an algorithm. None stands for "lbfgs"."""
    name = str(given or "lbfgs").lower()
    if (name := _LONG_NAMES.get(name, name)) not in DEFAULTS:
        raise ValueError(f"algorithm must be one of {', '.join(DEFAULTS)}, got {given!r}")
    return name
