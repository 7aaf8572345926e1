"""Tables with a column of any size and offset, and their optimum by Newton's method in float64."""

import numpy as np
from scipy.special import logsumexp, softmax


def table(seed, size, offset=0.0, rows=300):
    """Three columns, of which the first is `offset + size * z` and decides most, and 2 or 3 labels."""
    generator = np.random.default_rng(seed)
    plain = generator.normal(size=(rows, 3))
    count = 2 + seed % 2
    weights = np.stack([np.linspace(-3, 3, count), *generator.normal(size=(2, count))])
    labels = (plain @ weights + generator.gumbel(size=(rows, count))).argmax(1)
    return np.column_stack([offset + size * plain[:, 0], plain[:, 1:]]), labels


def objective(inputs, labels, weights, bias, l1, l2):
    """Of `weights` [F,K]."""
    scores = inputs @ weights + bias
    nll = (logsumexp(scores, 1) - scores[np.arange(len(labels)), labels]).sum()
    return nll + l1 * np.abs(weights).sum() + l2 * np.square(weights).sum()


def optimum(inputs, labels, l1, l2, bias=True):
    """The least objective. Newton's steps ignore units, and |w| is sqrt(w^2 + e^2), with e brought down to nothing."""
    centred = np.column_stack([inputs - inputs.mean(0), np.ones(len(inputs))]) if bias else inputs
    basis, triangle = np.linalg.qr(centred)
    count, size = labels.max() + 1, basis.shape[1]
    to_weights = np.kron(np.linalg.inv(triangle)[: inputs.shape[1]], np.eye(count))
    gold, point = np.eye(count)[labels], np.zeros(size * count)

    def value(point, blur):
        scores, weights = basis @ point.reshape(size, count), to_weights @ point
        return (
            logsumexp(scores, 1).sum() - (scores * gold).sum() + (l1 * np.hypot(weights, blur) + l2 * weights**2).sum()
        )

    for blur in 0.1 ** np.arange(7) if l1 else [1.0]:
        for _ in range(100):
            shares, weights = softmax(basis @ point.reshape(size, count), 1), to_weights @ point
            smooth = np.hypot(weights, blur)
            slope = (basis.T @ (shares - gold)).ravel() + to_weights.T @ (l1 * weights / smooth + 2 * l2 * weights)
            spread = shares[:, :, None] * (np.eye(count) - shares[:, None, :])
            hessian = np.einsum("ni,nj,nab->iajb", basis, basis, spread).reshape(len(point), -1)
            hessian += to_weights.T * (l1 * blur**2 / smooth**3 + 2 * l2) @ to_weights
            step = np.linalg.solve(hessian + 1e-10 * np.diag(hessian.diagonal()), -slope)
            if -slope @ step < 1e-8:
                break
            while value(point + step, blur) > value(point, blur) + 0.1 * slope @ step:
                step /= 2
            point += step
    return value(point, 0.0)
