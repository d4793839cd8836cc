"""Observe the layers' inputs and round their weights, a few layers at a time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.graph.walk import name_of
from lpconvert.model_io import release_pages
from lpconvert.precisions.base import Context
from lpconvert.precisions.blockwise.matrices import Fit, Matrix
from lpconvert.progress import advance
from lpconvert.quant.block_rounding import Compensation, damped, round_blocks
from lpconvert.quant.blocks import BlockFormat
from lpconvert.quant.input_noise import InputNoise
from lpconvert.quant.moments import Gram
from lpconvert.quant.observers import Observer

# All the Gram matrices of a decoder are about as large as its weights. Each pass over the samples
# gathers this much of them, so the number of passes does not grow with the model.
_GRAM_SHARE_OF_WEIGHTS, _LEAST_GRAM_BYTES = 0.125, 512 << 20
# Its factor takes 20 bytes for each of K * K numbers.
_MAX_COMPENSATED_K = 20_000

_Inputs = tuple[str, ...]


def fit_matrices(
    model: ir.Model,
    matrices: Sequence[Matrix],
    formats: Mapping[Matrix, BlockFormat],
    block_size: int,
    context: Context,
    *,
    compensates: bool,
) -> Fit:
    """Those in `formats` are rounded. The others' inputs are only observed."""
    readers: dict[_Inputs, list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        readers[tuple(dict.fromkeys(name_of(x.data) for x in matrix.products))].append(matrix)
    gram_bytes = {
        inputs: 4 * group[0].k ** 2
        for inputs, group in readers.items()
        if inputs and compensates and group[0].k <= _MAX_COMPENSATED_K
        if any(matrix in formats for matrix in group)
    }
    room = max(_GRAM_SHARE_OF_WEIGHTS * 4 * sum(x.size for x in matrices), _LEAST_GRAM_BYTES)
    fit = Fit()
    if (
        context.samples is None
    ):  # probes show which inputs are large, though not how they go together
        context = replace(context, samples=context.probes)
    for batch in _batches(list(readers), gram_bytes, room):
        watches: dict[Any, tuple[str, Observer]] = {}
        for inputs in batch if context.samples is not None else ():
            watches |= {(inputs, x): (x, Gram()) for x in inputs if inputs in gram_bytes}
            for matrix in readers[inputs] if inputs else ():
                array = matrix.array()
                noise = InputNoise(np.einsum("nk,nk->k", array, array).astype(float), block_size)
                watches |= {(matrix.name, x): (x, noise) for x in inputs}
        seen = context.observe(model, watches, "Calibrating", only_watched=True)
        for inputs in batch:
            release_pages()  # or the whole model would lie beside the factors
            compensation = _compensation(_merged(seen, inputs, inputs), block_size)
            for matrix in readers[inputs]:
                if (observed := _merged(seen, matrix.name, inputs)) is not None:
                    fit.inputs[matrix] = observed
                if matrix in formats:
                    advance("Rounding weights", len(fit.rounded), len(formats))
                    known = compensation or (observed and damped(observed.powers))
                    fit.rounded[matrix] = round_blocks(matrix.array(), formats[matrix], known)
    advance("Rounding weights", 1, 1)
    return fit


def _batches(
    keys: Sequence[_Inputs], sizes: Mapping[_Inputs, int], room: float
) -> Iterator[list[_Inputs]]:
    batch, used = list[_Inputs](), 0
    for key in keys:
        if (size := sizes.get(key, 0) * len(key)) and used and used + size > room:
            yield batch
            batch, used = [], 0
        batch.append(key)
        used += size
    yield batch


def _merged(seen: dict[Any, Any], owner: object, inputs: _Inputs) -> Any:
    """One observer for all the inputs, taken out of `seen`. None if no sample reached them."""
    observers = [seen.pop((owner, name)) for name in inputs if (owner, name) in seen]
    for other in observers[1:]:
        observers[0].merge(other)
    return observers[0] if observers and observers[0].rows else None


def _compensation(gram: Gram | None, block_size: int) -> Compensation | None:
    if gram is None:
        return None
    return Compensation.for_moments(gram.plain_moments()[0], gram.rows, block_size)
