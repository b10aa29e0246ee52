"""The terms of the loss, as plain functions. Similarities and sums are in float32."""

from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from blt_reasoner.errors import ReasonerError, require_at_least
from blt_reasoner.heads import InfoNCEHead
from blt_reasoner.metrics import slot_cosines
from blt_reasoner.retrieval import Pairs, candidates, similarity

TAU = 0.07


@dataclass(frozen=True)
class LossWeights:
    """A term of weight 0 is not computed, and its head is not built.

    Args:
        lambda_lm: Cross-entropy on y.
        lambda_id: InfoNCE between the mean slot and the final answer.
        lambda_slot: InfoNCE between each slot and its chunk.
        lambda_kl: The penalty on the size of z.
        lambda_decor: The penalty on cosines between a problem's slots.
        lambda_mah: The MAH forecast, which trains only its own head.
        tau_infonce: The temperature of both InfoNCE terms.
        lambda_words: Cross-entropy on each step's result and the tokens before it, read from its slot.
    """

    lambda_lm: float = 8.0
    lambda_id: float = 1.0
    lambda_slot: float = 1.0
    lambda_kl: float = 1e-4
    lambda_decor: float = 0.0
    lambda_mah: float = 1.0
    tau_infonce: float = TAU
    lambda_words: float = 5.0

    def __post_init__(self) -> None:
        require_at_least(0, **asdict(self))
        if self.tau_infonce == 0:
            raise ReasonerError("tau_infonce is 0, but must be above it.")


def lm_loss_on_y(logits_y: Tensor, y_ids: Tensor, y_attn: Tensor) -> Tensor:
    """Cross-entropy over the real tokens. `logits_y` [B, T, V] are already aligned with `y_ids` [B, T].

    Training gets the same value from `OutputLayer.nll`, which never holds all the logits.
    """
    real = y_attn.bool()
    return F.cross_entropy(logits_y[real].float(), y_ids[real], reduction="sum") / real.sum().clamp(min=1)


def infonce_loss(z_emb: Tensor, y_emb: Tensor, tau: float = TAU, *, target_ids: Tensor | None = None) -> Tensor:
    """The mean of the cross-entropies of S = z_emb·y_embᵀ/τ and of Sᵀ against the diagonal.

    Rows [B, e] are unit vectors. With distinct targets a constant z cannot get below log B. Rows with
    equal `target_ids` [B] are not each other's negatives.
    """
    logits = similarity(z_emb, y_emb) / tau
    if target_ids is not None:
        logits = logits.masked_fill(~candidates(target_ids), -torch.inf)
    both = logits.log_softmax(0).diagonal() + logits.log_softmax(1).diagonal()
    return -both.sum() / (2 * max(len(both), 1))


def infonce_per_slot_loss(
    z: Tensor, y_chunks: Tensor, head: InfoNCEHead, tau: float = TAU, *, target_ids: Tensor | None = None
) -> dict[str, Tensor]:
    """`infonce_loss` over the (problem, slot) pairs of z and `y_chunks`, both [B, K, d].

    Equal `target_ids` [B, K] mark equal chunks, and −1 a slot without one, which is neither a query nor a
    candidate. Returns `loss`, `acc_z2y`, `acc_y2z` and `acc_within_problem`.
    """
    if target_ids is None:
        target_ids = torch.arange(z.size(0) * z.size(1)).view(z.shape[:2])
    pairs = Pairs(target_ids, z.device)
    z_emb, y_emb = head(pairs.select(z), pairs.select(y_chunks))
    hits = pairs.hits(z_emb.detach(), y_emb.detach())
    accuracies = {name: hit.sum() / max(len(hit), 1) for name, hit in hits.items()}
    return {"loss": infonce_loss(z_emb, y_emb, tau, target_ids=pairs.ids), **accuracies}


def kl_to_gaussian(z: Tensor) -> Tensor:
    """The mean over slots of ½(‖z‖² − d): a penalty on size, which is negative below an RMS of 1."""
    return 0.5 * (z.float().square().sum(-1) - z.size(-1)).mean()


def slot_decorrelation_loss(z: Tensor) -> Tensor:
    """The mean squared cosine between different slots of a problem: 0 if orthogonal or K = 1, 1 if copies."""
    problems, slots, _ = z.shape
    others = 1 - torch.eye(slots, device=z.device)
    return (slot_cosines(z).square() * others).sum() / max(problems * slots * (slots - 1), 1)
