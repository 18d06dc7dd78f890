"""Attention and quantised layers in float64, and how results are compared with it."""

import torch
import trine

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def error(result, expected):
    result, expected = result.double().cpu(), expected.double().cpu()
    assert result.shape == expected.shape
    return float((result - expected).abs().max() / expected.abs().max())


def random_int_weight(device, bits, columns, scale_shape, offsets):
    """An IntWeight, and its matrix in float64."""
    torch.manual_seed(columns)
    rows, half = scale_shape[0], 2 ** (bits - 1)
    codes = torch.randint(-half, half, (rows, columns), dtype=torch.int8, device=device)
    scale, offset = torch.randn(2, *scale_shape, device=device)
    scale /= half
    w = trine.IntWeight.from_codes(codes, scale, bits=bits, offset=offset if offsets else None)
    scale, offset = (one.double().view(rows, -1, 1) for one in (scale, offset * offsets))
    return w, (codes.view(rows, scale.shape[1], -1) * scale + offset).view(rows, columns)


def straight_through(x, weight, bias=None):
    """BitNet's layer for training. Its roundings are decided in f32, and the rest is float64."""
    peak = x.detach().float().abs().amax(-1, keepdim=True).clamp(min=1e-5)
    factor = (127 / peak.double()).float()
    scale = weight.detach().double().abs().mean().float().clamp(min=1e-5)
    codes = (x.detach().float() * factor).round()
    trits = (weight.detach().float() / scale).round().clamp(-1, 1)
    x, weight = x.double(), weight.double()
    x = x + (codes.double() / factor - x).detach()
    weight = weight + (trits.double() * scale - weight).detach()
    return torch.nn.functional.linear(x, weight, None if bias is None else bias.double())


def attend(
    q,
    k,
    v,
    *,
    causal,
    scale=None,
    window=None,
    softcap=None,
    sinks=None,
    alibi_slopes=None,
    tree=None,
):
    """The (out, lse) of one sequence [tokens, heads, dim]."""
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    (heads, queries, dim), keys = q.shape, k.shape[1]
    scores = q @ k.mT * (dim**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    own = torch.arange(keys - queries, keys, device=q.device)
    back = own[:, None] - torch.arange(keys, device=q.device)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[:, None, None] * back.abs()
    most_back, most_ahead = window if isinstance(window, tuple) else ((window or 0) - 1, -1)
    hidden = (back < 0) & causal
    hidden |= (back > most_back) & (most_back >= 0) | (-back > most_ahead) & (most_ahead >= 0)
    for query, parent in enumerate([] if tree is None else tree.tolist()):
        hidden[query] = hidden[parent] if parent >= 0 else back[0] <= 0
        hidden[query, own[query]] = False
    scores = scores.masked_fill(hidden, -torch.inf)
    sinks = q.new_full((heads,), -torch.inf) if sinks is None else sinks.double()
    lse = torch.cat([scores, sinks[:, None, None].expand(-1, queries, 1)], -1).logsumexp(-1)
    weights = (scores - lse[..., None]).exp().nan_to_num(0)
    return (weights @ v).transpose(0, 1), lse.T


def assert_attention(result, expected):
    """Compares pairs (out, lse), as closely as the dtype of the result allows."""
    (out, lse), (expected_out, expected_lse) = result, expected
    tolerance = TOLERANCES[out.dtype]
    assert lse.dtype == torch.float32
    limit = tolerance * float(expected_out.abs().max())
    torch.testing.assert_close(out.double(), expected_out, rtol=0, atol=limit)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-6, atol=tolerance)


def assert_paged(
    result, q, k_cache, v_cache, table, lengths, q_starts=None, causal=True, tree=None, **options
):
    """Checks each sequence by itself, since a long one has far smaller values than a short one."""
    starts = range(len(q) + 1) if q_starts is None else q_starts.tolist()
    for seq, length in enumerate(lengths.tolist()):
        rows = slice(starts[seq], starts[seq + 1])
        if rows.start < rows.stop:
            k, v = (cache[table[seq]].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
            parents = None if tree is None else tree[rows]
            expected = attend(q[rows], k, v, causal=causal, tree=parents, **options)
            assert_attention([x[rows] for x in result], expected)
