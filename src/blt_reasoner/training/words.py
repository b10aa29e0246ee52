"""A slot must name the tokens that its step turns on: the result, and those just before it."""

from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blt_reasoner.backbone.tokens import Tokens, encode
from blt_reasoner.model.batch_pass import BatchPass
from blt_reasoner.model.latent_model import LatentModel
from blt_reasoner.model.parts import Mean, Term
from blt_reasoner.ops.transfer import sent
from blt_reasoner.precision import full_precision
from blt_reasoner.problems import Problem

RESULT, BEFORE = 4, 8  # tokens of each at most, counted from its end
RIVALS, WIDTH = 1024, 128
USED = 0.01  # scales the readout's gradient, which Adam undoes, so that it has no say in clipping


class StepWords(Term):
    """Cross-entropy of each such token, read from the slot by a linear map for its place.

    A token competes with the commonest of those in the calibration rows, and not with the whole vocabulary.
    """

    needs_slots = True
    rivals: Tensor  # token ids, then −1 where there are fewer
    centre: Tensor  # of their embeddings
    size: Tensor

    def build(self, model: LatentModel) -> None:
        width = model.backbone.width
        self.query, self.key = nn.Linear(width, (RESULT + BEFORE) * WIDTH), nn.Linear(width, WIDTH, bias=False)
        self.used = nn.Linear(width, RESULT + BEFORE)  # which places hold a token; it serves the readout alone
        self.register_buffer("rivals", torch.full((RIVALS,), -1))
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("size", torch.tensor(1.0))

    def calibrate(self, model: LatentModel, groups: Sequence[Sequence[Problem]]) -> None:
        problems = [problem for group in groups for problem in group]
        counts = Counter(token for *_, token in named_tokens(model.backbone.tokens, problems, model.settings.num_slots))
        if len(counts) > 1:
            ids = self.rivals.new_tensor([token for token, _ in counts.most_common(RIVALS)])
            vectors = model.backbone.peft.get_input_embeddings()(ids).float()
            self.rivals[: len(ids)], self.centre[:] = ids, vectors.mean(0)
            self.size.copy_((vectors - self.centre).square().mean().sqrt())

    def forward(self, batch: BatchPass) -> Mean:
        named = torch.tensor(named_tokens(batch.tokens, batch.problems, batch.num_slots), dtype=torch.long)
        row, slot, place, token = sent(named, self.rivals.device).view(-1, 4).T
        with full_precision(token.device):
            queries = self._queries(batch.z)[row, slot, place]
            own, rivals = self._keys(batch.model, torch.cat([token, self.rivals])).split([len(token), RIVALS])
            wrong = (queries @ rivals.T).masked_fill((self.rivals < 0) | (self.rivals == token[:, None]), -torch.inf)
            losses = -torch.cat([(queries * own).sum(1, keepdim=True), wrong], 1).log_softmax(1)[:, 0]
            used = self.used(batch.z.detach())
            truth = torch.zeros_like(used).index_put_((row, slot, place), used.new_ones(()))
            doubt = F.binary_cross_entropy_with_logits(used, truth, reduction="none").mean((1, 2))[row]
        return Mean(losses + USED * (doubt - doubt.detach()))

    def says(self, model: LatentModel, z: Tensor) -> list[list[str]] | None:
        if self.rivals[0] < 0:  # the training rows had no steps
            return None
        with full_precision(z.device):
            scores = (self._queries(z) @ self._keys(model, self.rivals).T).masked_fill(self.rivals < 0, -torch.inf)
            ids = torch.where(self.used(z) > 0, self.rivals[scores.argmax(-1)], -1).flip(-1).tolist()
        text = model.backbone.tokens.text
        return [[said.strip() for said in text([[i for i in slot if i >= 0] for slot in row])] for row in ids]

    def _queries(self, z: Tensor) -> Tensor:
        return self.query(z).unflatten(-1, (-1, WIDTH)) * (2 / WIDTH**0.5)

    def _keys(self, model: LatentModel, ids: Tensor) -> Tensor:
        embedded = model.backbone.peft.get_input_embeddings()(ids.clamp(min=0)).float()
        return self.key((embedded - self.centre) / self.size)


def named_tokens(tokens: Tokens, problems: Sequence[Problem], slots: int) -> list[tuple[int, int, int, int]]:
    """Each one's row, slot, place and id. Places from `RESULT` on are before the result, or in a chunk without one."""
    pieces = [
        (row, slot, first, most, f" {text.strip()}")  # a space, so that a word is the same token wherever it stands
        for row, problem in enumerate(problems)
        for slot, (chunk, cut) in enumerate(zip(problem.chunks(slots), problem.results(slots), strict=True))
        for first, most, text in (
            (0, RESULT, cut.result if cut else ""),
            (RESULT, BEFORE, cut.before if cut else chunk),
        )
        if text.strip()
    ]
    rows = encode(tokens.tokenizer, [piece[-1] for piece in pieces]).input_ids if pieces else []
    return [
        (row, slot, first + place, token)
        for (row, slot, first, most, _), ids in zip(pieces, rows, strict=True)
        for place, token in enumerate(ids[::-1][:most])
    ]
