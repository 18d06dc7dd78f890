"""What a decoder needs around its attention and linear layers."""

from typing import Any

from trine import _core
from trine._ops.frameworks import Array
from trine._ops.routing import needs_torch_op, torch_ops
from trine._ops.weights import IntWeight, PackedWeight, TernaryWeight

DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def _kernels(*values: object) -> Any:
    return torch_ops() if needs_torch_op(*values) else _core


def embedding(w: TernaryWeight | IntWeight | Array, ids: Array, *, dtype: str = "f32") -> Array:
    """The rows of a weight that the ids name, from `[...]` to `[..., K]`.

    Args:
        w: A TernaryWeight, an IntWeight, or a float array `[N, K]`.
        ids: int32 or int64. One outside the weight is a bad index.
        dtype: "f32", "bf16" or "f16", for the result.
    """
    if dtype not in DTYPES:
        raise ValueError(f'embedding: dtype must be "f32", "bf16" or "f16", got {dtype!r}')
    if getattr(ids, "ndim", 1) != 1:
        rows = embedding(w, ids.reshape(-1), dtype=dtype)
        return rows.reshape(*ids.shape, rows.shape[1])
    if isinstance(w, PackedWeight):
        if needs_torch_op(ids):
            return torch_ops().embedding(w._torch_tiles(), ids, DTYPES[dtype])
        return _core.packed_embedding(w._weight, ids, DTYPES[dtype])
    if needs_torch_op(w, ids):
        return torch_ops().embedding((w, None), ids, DTYPES[dtype])
    return _core.dense_embedding(w, ids, DTYPES[dtype])


def rms_norm(
    x: Array, weight: Array, *, eps: float = 1e-6, residual: Array | None = None
) -> Array | tuple[Array, Array]:
    """`x / sqrt(mean(x ** 2) + eps) * weight` along the last axis, in the dtype of `x`.

    Args:
        weight: `[width]`.
        residual: With one, in the shape of `x`, it returns `(norm(x + residual), x + residual)`.
            The sum has the residual's dtype.
    """
    return _kernels(x, weight, residual).rms_norm(x, weight, eps, residual)


def rope(
    q: Array, k: Array, positions: Array, frequencies: Array, *, interleaved: bool = False
) -> None:
    """Rotates queries and keys in place.

    Args:
        q, k: `[tokens, heads, dim]` and `[tokens, kv_heads, dim]`, or with a batch axis first.
        positions: `[tokens]` or `[batch, tokens]`, int32 or int64.
        frequencies: f32 `[pairs]`. Only the first `2 * pairs` channels of a head turn.
        interleaved: Pair i is the channels `2i` and `2i + 1`, and not `i` and `i + pairs`.
    """
    _kernels(q, k, frequencies).rope(q, k, positions, frequencies, interleaved)


def sample(
    logits: Array,
    *,
    temperature: float | Array,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    seed: int | Array,
) -> Array:
    """Draws a token from each row of `logits` `[rows, vocab]`, as int32 `[rows]`.

    Each option is a number, or an array with one for each row. A row gives -1 if it holds NaN or
    plus infinity, or nothing but minus infinity.

    Args:
        temperature: 0 takes the likeliest token.
        min_p, top_k, top_p: Keep only the likeliest tokens, in that order.
        seed: Given a number, row i uses `seed + i`. Give new seeds at each step.
    """
    options = temperature, top_k, top_p, min_p, seed
    return _kernels(logits, *options).sample(logits, *options)
