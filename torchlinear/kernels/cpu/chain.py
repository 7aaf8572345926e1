"""The chain kernels for CPU tensors: those of `arrays`, with the arguments of `torchlinear.kernels.reference`."""

import torch
from torch import Tensor

from torchlinear.kernels.cpu import arrays, fused
from torchlinear.kernels.cpu.batch import Array, Batch
from torchlinear.kernels.cpu.messages import send, send_back
from torchlinear.kernels.rows import live_rows


def supports(scores: Tensor, transitions: Tensor) -> bool:
    """Whether these kernels can serve the input."""
    return scores.is_cpu and scores.dtype in (torch.float32, torch.float64) and transitions.dtype == scores.dtype


def forward_backward(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    labels: Tensor | None,
    weights: Tensor | None,
    length: int,
    reduction: str,
    gradients: bool,
) -> tuple[Tensor, ...]:
    """Return log Z, or the NLL of `labels` [N], weighted and reduced, and its gradients if asked (else empty)."""
    batch = _batch(scores, transitions, offsets, mask, labels)
    return _tensors(arrays.forward_backward(batch, _optional(weights), reduction, gradients))


def viterbi(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int
) -> tuple[Tensor, ...]:
    """Return the best labels [N] and their score [B]."""
    return _tensors(arrays.viterbi(_batch(scores, transitions, offsets, mask)))


def topk(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, k: int
) -> tuple[Tensor, ...]:
    """Return the k best paths [k,N] and their scores [B,k]."""
    return _tensors(arrays.topk(_batch(scores, transitions, offsets, mask), k))


def sample(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, uniforms: Tensor
) -> Tensor:
    """Draw paths [S,N], turning each of the float64 `uniforms` [S,N] into one label."""
    return torch.from_numpy(arrays.sample(_batch(scores, transitions, offsets, mask), _array(uniforms)))


def hessian_product(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    length: int,
    score_direction: Tensor,
    transition_direction: Tensor,
) -> tuple[Tensor, ...]:
    """Multiply each sequence's Hessian of log Z by a direction: like the scores, and [B,*transitions.shape]."""
    batch = _batch(scores, transitions, offsets, mask)
    return _tensors(arrays.hessian_product(batch, _array(score_direction), _array(transition_direction)))


def local_loss(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    labels: Tensor,
    weights: Tensor | None,
    length: int,
    reduction: str,
    gradients: bool,
) -> tuple[Tensor, ...]:
    """Return the NLL of a softmax at each token and its gradients, as `forward_backward` does."""
    batch = _batch(scores, transitions, offsets, mask, labels)
    return _tensors(fused.softmax_loss(batch, _optional(weights), reduction, gradients))


softmax_loss = local_loss  # with transitions of shape [1,1]


def partial_loss(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    allowed: Tensor,
    weights: Tensor | None,
    length: int,
    reduction: str,
    gradients: bool,
) -> tuple[Tensor, ...]:
    """Return the NLL of all paths within `allowed` [N,K] and its gradients, likewise."""
    batch = _batch(scores, transitions, offsets, mask)
    return _tensors(fused.partial_loss(batch, _array(allowed), _optional(weights), reduction, gradients))


def entropy(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, *options: object
) -> tuple[Tensor, ...] | None:
    """Return the entropies [B] and their gradients, or None. Only a loss's last option, `gradients`, counts."""
    results = fused.entropy(_batch(scores, transitions, offsets, mask), bool(options[-1]))
    return None if results is None else _tensors(results)


def local_scores(scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int) -> Tensor:
    """Return a MEMM's scores with its normalisers folded in."""
    return torch.from_numpy(arrays.local_scores(_batch(scores, transitions, offsets, mask)))


def marginals(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int
) -> tuple[Tensor, ...]:
    """Return log Z [B] and the marginals, without the expected transitions."""
    return _tensors(arrays.marginals(_batch(scores, transitions, offsets, mask)))


def _array(tensor: Tensor) -> Array:
    return tensor.numpy(force=True)


def _optional(tensor: Tensor | None) -> Array | None:
    return None if tensor is None else tensor.numpy(force=True)


def _tensors(results: tuple[Array, ...]) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, results))


def _batch(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, labels: Tensor | None = None
) -> Batch:
    return arrays.make_batch(_array(scores), _array(transitions), _array(offsets), _optional(mask), _optional(labels))


def messages(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, backwards: bool
) -> Tensor:
    """Return the messages [N,*state]."""
    return torch.from_numpy(send(*_with_live_rows(scores, transitions, offsets, mask), backwards))


def messages_backward(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    length: int,
    backwards: bool,
    result: Tensor,
    gradient: Tensor,
) -> tuple[Tensor, Tensor]:
    """Carry the `gradient` of the messages `result` back to the scores and the transitions."""
    chain = _with_live_rows(scores, transitions, offsets, mask)
    by_row, by_table = send_back(*chain, backwards, result.numpy(force=True), gradient.numpy(force=True))
    return torch.from_numpy(by_row), torch.from_numpy(by_table)


def _with_live_rows(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None
) -> tuple[Array, Array, Array, Array]:
    rows = live_rows(scores, mask).nonzero()[:, 0].contiguous()
    return scores.numpy(force=True), transitions.numpy(force=True), offsets.numpy(), rows.numpy()
