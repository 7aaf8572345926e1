"""pytorch-crf's interface on torchlinear's kernels: replace `from torchcrf import CRF` and change nothing else."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchlinear.inference import arguments, losses
from torchlinear.inference.chain import Chain
from torchlinear.kernels.rows import IGNORE
from torchlinear.models import crf

__all__ = ["CRF"]

_HOW_TO_EXPORT = "trace or export a module that returns crf.chain(emissions, mask).viterbi(), which is a tensor"


class CRF(nn.Module):
    """A CRF with the arguments, results and state dict of `torchcrf.CRF`.

    Tensors are [T,B,...] unless `batch_first`. Unlike the original it takes any mask (holes, a masked first token,
    empty rows, any dtype) and tags of -100: such positions do not exist, and their neighbours are linked.
    """

    _awaits_weights = False  # made on the meta device, and not yet loaded
    _initialised_by_transformers = False

    def __init__(self, num_tags: int, batch_first: bool = False) -> None:
        if num_tags <= 0:
            raise ValueError(f"invalid number of tags: {num_tags}")
        super().__init__()
        self.num_tags = num_tags
        self.batch_first = batch_first
        self.start_transitions, self.end_transitions, self.transitions = (
            nn.Parameter(torch.empty(shape)) for shape in ((num_tags,), (num_tags,), (num_tags, num_tags))
        )
        self.reset_parameters()
        self._awaits_weights = self.transitions.is_meta

    def reset_parameters(self) -> None:
        """Draw the weights from U(-0.1, 0.1), in the original's order, so that a seed gives the same model."""
        for weights in (self.start_transitions, self.end_transitions, self.transitions):
            nn.init.uniform_(weights, -0.1, 0.1)

    def forward(self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: str = "sum") -> Tensor:
        """Return the log-likelihood (not its negative) of `tags` [T,B] under `emissions` [T,B,K].

        `reduction` is "sum", "mean", "token_mean", or "none" for [B].
        """
        chain = self.chain(emissions, mask)
        _match(emissions, "tags", tags)
        if reduction not in arguments.REDUCTIONS:
            raise ValueError(f"invalid reduction: {reduction}")
        tags = tags if self.batch_first else tags.T
        labels = arguments.label_rows(tags, chain.shape, chain.scores)
        return -losses.checked(losses.nll(chain, labels, reduction, None), chain, tags)

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """Return the best tags of each sequence, one for each position that is not masked."""
        if torch._C._is_tracing():
            raise RuntimeError(f"torch.jit.trace would record the lists of `decode` as constants; {_HOW_TO_EXPORT}")
        chain = self.chain(emissions, mask)
        best = chain.viterbi().cpu()
        if not emissions.is_cpu and ((best == IGNORE).flatten() & chain.live.cpu()).any():
            chain.check()  # the lists need the device's results anyway, so this costs no further wait
        return [path[path != IGNORE].tolist() for path in best.numpy()]

    def chain(self, emissions: Tensor, mask: Tensor | None = None) -> Chain:
        """Return the distribution over tags, for marginals, top-k and the rest. Its results are batch first."""
        if emissions.dim() != 3:
            raise ValueError(f"emissions must have dimension of 3, got {emissions.dim()}")
        if emissions.shape[2] != self.num_tags:
            raise ValueError(f"expected last dimension of emissions is {self.num_tags}, got {emissions.shape[2]}")
        if mask is not None:
            _match(emissions, "mask", mask)
        if not self.batch_first:
            emissions, mask = emissions.transpose(0, 1), None if mask is None else mask.T
        return Chain(emissions, self._table(), mask)

    def to_torchlinear(self) -> crf.CRF:
        """Return a `torchlinear.CRF` with a copy of these weights. It is batch first, and its `loss` is the NLL."""
        model = crf.CRF(self.num_tags).to(self.transitions)
        with torch.no_grad():
            model.transitions.weight.copy_(self._table())
        return model.train(self.training)

    def _table(self) -> Tensor:
        moves = torch.cat([self.transitions, self.start_transitions[None]])
        return torch.cat([moves, functional.pad(self.end_transitions, (0, 1))[:, None]], 1)

    @property
    def _is_hf_initialized(self) -> bool:
        # transformers' `from_pretrained` builds a model on the meta device, and leaves as raw memory the weights that
        # the checkpoint lacks, unless it knows the module's class. It reads this flag just before it would initialise
        # them, and marks the weights that it has loaded with the same name.
        if self._awaits_weights and not self.transitions.is_meta:
            self._awaits_weights = False
            for weights in self.parameters():
                if not getattr(weights, "_is_hf_initialized", False):
                    nn.init.uniform_(weights, -0.1, 0.1)
        return self._initialised_by_transformers

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        if not self.transitions.is_meta:
            self._awaits_weights, self._initialised_by_transformers = False, value

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any) -> None:
        self._awaits_weights &= prefix + "transitions" not in state_dict
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(f"torch.jit.script cannot compile the CRF's kernels; {_HOW_TO_EXPORT}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_tags={self.num_tags})"


def _match(emissions: Tensor, name: str, other: Tensor) -> None:
    # Programs match on the text of the original's errors, so these keep it.
    if other.shape != emissions.shape[:2]:
        raise ValueError(
            f"the first two dimensions of emissions and {name} must match, "
            f"got {tuple(emissions.shape[:2])} and {tuple(other.shape)}"
        )
