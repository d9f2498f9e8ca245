"""Transformer-XL written for clarity alone: one row, one query and one head at a time, in float64."""

import math

import torch
import torch.nn.functional as F


def sinusoid(position, width):
    angles = position / 10000 ** (torch.arange(0, width, 2, dtype=torch.float64) / width)
    return torch.cat([angles.sin(), angles.cos()])


def turn(x, position):
    sin, cos = sinusoid(position, len(x)).chunk(2)
    turned = torch.complex(*x.chunk(2)) * torch.complex(cos, sin)
    return torch.cat([turned.real, turned.imag])


def attention(w, prefix, c, context, n_queries):
    q, k, v = (context @ w[prefix + "qkv.weight"].T).view(len(context), 3, c.n_head, c.d_head).unbind(1)
    if c.qk_norm:
        q, k = F.layer_norm(q, (c.d_head,)), F.layer_norm(k, (c.d_head,))

    def score(i, j, h):
        if c.attn_type == 2:
            return q[i, h] @ k[j, h]
        if c.attn_type == 4:
            return turn(q[i, h], i) @ turn(k[j, h], j)
        distance = min(i - j, c.clamp_len) if c.clamp_len > 0 else i - j
        r = (w[prefix + "position.weight"] @ sinusoid(distance, c.d_model)).view(c.n_head, c.d_head)
        return (q[i, h] + w["r_w_bias"][h]) @ k[j, h] + (q[i, h] + w["r_r_bias"][h]) @ r[h]

    rows = []
    for i in range(len(context) - n_queries, len(context)):
        seen = [j for j in range(i + 1) if not c.same_length or i - j < c.mem_len]
        scores = [torch.stack([score(i, j, h) for j in seen]) / math.sqrt(c.d_head) for h in range(c.n_head)]
        rows.append(torch.cat([s.softmax(0) @ v[seen, h] for h, s in enumerate(scores)]))
    return torch.stack(rows) @ w[prefix + "out.weight"].T


def softmax_table(w):
    return w.get("vocabulary.out_tables.0", w["vocabulary.tables.0"])


def looked_up(w, c, text):
    """What --bigram_rows and --copy_len add for the last token of the text, a list."""
    text = [0] * (c.copy_len + 1) + text
    added = torch.zeros(c.d_model, dtype=torch.float64)
    if c.bigram_rows:
        added = added + 3 * w["ngrams.bigrams"][(text[-2] * 48271 + text[-1]) * 48271 % (2**31 - 1) % c.bigram_rows]
    if c.copy_len:
        length, guess = 0, 0
        for n in (1, 2):
            for end in range(len(text) - c.copy_len, len(text)):  # the longest match wins, and then the latest
                if text[end - n : end] == text[-n:]:
                    length, guess = n, text[end]
        added = added + 3 * w["ngrams.copy_gates"][length] * softmax_table(w)[guess] * math.sqrt(c.d_model)
    return added


def losses(w, c, tokens, tgt_len):
    """Each next-token loss of one row, for a model with a plain softmax."""

    def norm(x, name):
        return F.layer_norm(x, (c.d_model,), w[name + ".weight"], w[name + ".bias"])

    def feed_forward(x, layer, inputs):
        p = f"layers.{layer}."
        h = F.linear(x, w[p + "ff.up.weight"], w[p + "ff.up.bias"])
        if c.layer_embeddings:
            h = h + 4 * w[f"vocabulary.layer_tables.{layer}"][inputs]
        h = h.relu() ** (2 if c.activation == "relu2" else 1)
        return F.linear(h, w[p + "ff.down.weight"], w[p + "ff.down.bias"])

    table, result, seen = w["vocabulary.tables.0"], [], []
    memory = [torch.zeros(0, c.d_model, dtype=torch.float64)] * c.n_layer
    for inputs, targets in zip(tokens[:-1].split(tgt_len), tokens[1:].split(tgt_len), strict=True):
        x = table[inputs] * math.sqrt(c.d_model)
        seen = seen if c.mem_len else []
        x = x + torch.stack([looked_up(w, c, seen + inputs[: i + 1].tolist()) for i in range(len(x))])
        seen += inputs.tolist()
        if c.attn_type == 2:
            x = x + torch.stack([sinusoid(len(x) - 1 - i, c.d_model) for i in range(len(x))])
        for i in range(c.n_layer):
            p, context = f"layers.{i}.", torch.cat([memory[i], x])
            memory[i] = context.detach()[max(0, len(context) - c.mem_len) :]
            for back in range(1, c.token_shift + 1):
                earlier = torch.cat([torch.zeros(back, c.d_model), context])[-len(x) - back : -back]
                x = x + w[p + f"shift.shares.{back - 1}"] * earlier
            if c.pre_lnorm:
                x = x + attention(w, p + "attention.", c, norm(context, p + "attention_norm"), len(x))
                x = x + feed_forward(norm(x, p + "ff_norm"), i, inputs)
            else:
                x = norm(x + attention(w, p + "attention.", c, context, len(x)), p + "attention_norm")
                x = norm(x + feed_forward(x, i, inputs), p + "ff_norm")
        logits = x @ softmax_table(w).T + w["vocabulary.out_biases.0"]
        result.append(F.cross_entropy(logits, targets, reduction="none"))
    return torch.cat(result)
