"""The method written the plain way: padded batches, PEFT's own layers, transformers' cache, full logits.

It uses a `LatentModel`'s weights and none of its code, so the fast path can be checked against it.
"""

import inspect

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache


def pad(rows, side, device):
    ids = pad_sequence([torch.tensor(row) for row in rows], True, padding_side=side)
    real = pad_sequence([torch.ones(len(row), dtype=torch.long) for row in rows], True, padding_side=side)
    return ids.to(device), real.to(device)


class Context:
    """Everything read so far."""

    def __init__(self, lm, rows):
        self.lm, self.cache, self.tapped = lm, DynamicCache(), []
        self.mask = torch.zeros(rows, 0, dtype=torch.long, device=lm.device)
        self.length = self.mask.sum(1, keepdim=True)
        self.keyword = "cache" if "cache" in inspect.signature(lm.base_model.forward).parameters else "past_key_values"

    def read(self, inputs, real=None, tap=False, every_layer=False):
        real = self.mask.new_ones(inputs.shape[:2]) if real is None else real
        self.mask = torch.cat([self.mask, real], 1)
        output = self.lm.base_model(
            inputs_embeds=inputs.to(self.lm.dtype),
            attention_mask=self.mask,
            position_ids=(self.length + real.cumsum(1) - 1).clamp(min=0),
            use_cache=True,
            output_hidden_states=tap or every_layer,
            **{self.keyword: self.cache},
        )
        assert self.cache.get_seq_length() == self.mask.size(1), "transformers ignored the cache"
        self.length = self.length + real.sum(1, keepdim=True)
        self.states = output.hidden_states
        if tap:
            self.tapped.append(output.hidden_states[round(0.75 * self.lm.config.num_hidden_layers)].detach())
        return output.last_hidden_state


def think(model, questions, tap=False):
    """z, and the context that y goes on from."""
    lm, settings = model.backbone.peft.get_base_model(), model.settings
    ids, real = pad(questions, "left", lm.device)
    context = Context(lm, len(ids))
    state = context.read(lm.get_input_embeddings()(ids), real)[:, -1]
    slots = []
    for slot in range(settings.num_slots):
        if settings.pause:
            slots.append(model.pause[slot].expand(len(ids), -1))
        else:
            scaled = (state - model.projector.standardise.mean) / model.projector.standardise.std
            slots.append(model.projector.linear(scaled).float())
        state = context.read(slots[-1][:, None] * model.embedding_rms * model.settings.slot_scale, tap=tap)[:, -1]
    z = torch.stack(slots, 1) if slots else state[:, None][:, :0]
    if settings.bottleneck == "masked":
        context.mask = F.pad(context.mask[:, ids.size(1) :], (ids.size(1), 0))
    if settings.bottleneck == "strict":
        context = Context(lm, len(ids))
        context.read(z * model.embedding_rms * model.settings.slot_scale, tap=tap)
    return z, context


def teacher_force(model, context, solutions, tap=False):
    """Logits, their targets, and which are real."""
    lm = context.lm
    targets, real = pad(solutions, "right", lm.device)
    ids = F.pad(targets[:, :-1], (1, 0), value=model.backbone.tokens.separator)
    logits = lm.get_output_embeddings()(context.read(lm.get_input_embeddings()(ids), real, tap))
    cap = getattr(lm.config, "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits, targets, real


@torch.no_grad()
def generate(model, questions, steps):
    """[B, steps] greedy tokens, which go on past end-of-text."""
    _, context = think(model, questions)
    lm, tokens = context.lm, []
    ids = context.mask.new_full((len(questions), 1), model.backbone.tokens.separator)
    for _ in range(steps):
        ids = lm.get_output_embeddings()(context.read(lm.get_input_embeddings()(ids))).argmax(-1)
        tokens.append(ids)
    return torch.cat(tokens, 1)


@torch.no_grad()
def encode(model, text):
    tokenizer, peft = model.backbone.tokens.tokenizer, model.backbone.peft
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(text, add_special_tokens=False).input_ids]])
    with peft.disable_adapter():
        states = peft.get_base_model().base_model(input_ids=ids.to(model.device)).last_hidden_state
    return states[0, 1:].float().mean(0)


def contrast(head, standardiser, queries, texts, model):
    targets = (torch.stack([encode(model, text) for text in texts]) - standardiser.mean) / standardiser.std
    scores = F.cosine_similarity(head.g(queries)[:, None].float(), head.h(targets)[None].float(), dim=-1)
    twins = torch.tensor([[a == b and i != j for j, b in enumerate(texts)] for i, a in enumerate(texts)])
    scores = scores.masked_fill(twins.to(model.device), -torch.inf) / model.settings.loss.tau_infonce
    labels = torch.arange(len(texts), device=model.device)
    return (F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)) / 2


def words_loss(model, problems, z):
    """The head that only serves the readout adds a gradient, and nothing to the value."""
    term, tokenizer, losses = model.terms.words, model.backbone.tokens.tokenizer, []
    embedding = model.backbone.peft.get_input_embeddings()
    vectors = embedding(torch.arange(len(embedding.weight), device=z.device))
    keys = term.key((vectors.float() - term.centre) / term.size)
    for row, problem in enumerate(problems):
        used, own = torch.zeros(z.size(1), 12, device=z.device), []
        for slot, (chunk, cut) in enumerate(zip(problem.chunks(z.size(1)), problem.results(z.size(1)), strict=True)):
            queries = term.query(z[row, slot]).view(12, -1)
            for text, places in (cut.result if cut else "", range(4)), (cut.before if cut else chunk, range(4, 12)):
                ids = tokenizer(f" {text.strip()}", add_special_tokens=False).input_ids if text.strip() else []
                for token, place in zip(reversed(ids), places, strict=False):
                    rivals, used[slot, place] = [token, *(set(term.rivals.tolist()) - {token, -1})], 1
                    own.append(-(keys[rivals] @ queries[place] * 2 / queries.size(1) ** 0.5).log_softmax(0)[0])
        doubt = F.binary_cross_entropy_with_logits(term.used(z[row].detach()), used)
        losses += [value + 0.01 * (doubt - doubt.detach()) for value in own]
    return torch.stack(losses).mean()


def forecast_error(model, problems, z, context, nll, real):
    tokenizer, errors, slots = model.backbone.tokens.tokenizer, [], z.size(1)
    states = torch.cat(context.tapped, 1).float()
    for row, problem in enumerate(problems):
        losses = nll[row, : real[row].sum()].detach()
        inputs = F.layer_norm(states[row, : slots + len(losses)], states.shape[-1:])
        community = z[row].detach().mean(0)[None] if slots else None
        size = model.terms.mah.head(inputs[None], community).divergence[0].float().square().mean(-1).sqrt()
        errors += list(size[slots:] + model.terms.mah.bias[-1] - losses.log1p())
        offsets = tokenizer(problem.solution, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
        parts = [
            [i for i, (_, end) in enumerate(offsets) if start < end <= stop] for start, stop in problem.spans(slots)
        ]
        for slot, part in enumerate(parts or [slice(None)] * slots):
            errors.append(size[slot] + model.terms.mah.bias[slot] - losses[part].mean().log1p())
    return torch.stack(errors).square().mean()


def question_ids(model, text):
    tokenizer, turns = model.backbone.tokens.tokenizer, [{"role": "user", "content": text}]
    chat = model.settings.chat_template
    return (tokenizer.apply_chat_template(turns, add_generation_prompt=True) if chat else tokenizer(text)).input_ids


def loss(model, problems):
    """The weighted sum of all the terms."""
    tokenizer, weights = model.backbone.tokens.tokenizer, model.settings.weights
    z, context = think(model, [question_ids(model, problem.question) for problem in problems], tap=True)
    solutions = [tokenizer(problem.solution, add_special_tokens=False).input_ids for problem in problems]
    end = model.backbone.tokens.end if model.settings.chat_template else tokenizer.eos_token_id
    logits, targets, real = teacher_force(model, context, [[*y, end] for y in solutions], tap=True)
    nll = F.cross_entropy(logits.float().mT, targets, reduction="none")
    total = weights.lambda_lm * nll[real.bool()].mean()
    if weights.lambda_id:
        texts = [f"#### {problem.answer}" for problem in problems]
        total += weights.lambda_id * contrast(model.terms.id.head, model.terms.id.standardise, z.mean(1), texts, model)
    if weights.lambda_slot:
        texts = [chunk for problem in problems for chunk in problem.chunks(z.size(1))]
        queries = torch.cat([z[row, : len(problem.chunks(z.size(1)))] for row, problem in enumerate(problems)])
        total += weights.lambda_slot * contrast(
            model.terms.slot.head, model.terms.slot.standardise, queries, texts, model
        )
    if weights.lambda_words:
        total += weights.lambda_words * words_loss(model, problems, z)
    if weights.lambda_kl:
        total += weights.lambda_kl * z.size(-1) * (z.square().mean() - 1) / 2
    if weights.lambda_decor and z.size(1) > 1:
        first, second = torch.triu_indices(z.size(1), z.size(1), 1)
        total += weights.lambda_decor * F.cosine_similarity(z[:, first], z[:, second], dim=-1).square().mean()
    if weights.lambda_mah:
        total += weights.lambda_mah * forecast_error(model, problems, z, context, nll, real)
    return total
