"""Notice values that a quantizer rescaled or shifted, and left under their old names.

Such a value looks ruined and is not, so it must not be paired. There are two signs. A float node
has other constants than it had. Or the node that undoes the change does far worse when fed the
reference's values than in the converted model, which rounding alone cannot bring about.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from lpconvert.evaluate.op_precisions import Precisions
from lpconvert.evaluate.per_node.error_stats import ValueStats
from lpconvert.evaluate.per_node.pairing import Pair
from lpconvert.graph.walk import is_fp32, stored_tensor
from lpconvert.plan import Precision

_TELLTALE_DB = 6.0
# A value counts as rescaled while it is clearly worse than the restored one, and poor in itself.
_WORSE_DB, _POOR_DB = 3.0, 20.0


def beside_edited_constants(pairs: list[Pair], precisions: Precisions) -> set[ir.Value]:
    """The reference values that a changed bias or factor may have left unlike their namesakes."""
    by_value = {pair.converted: pair for pair in pairs}
    found: set[ir.Value] = set()
    for pair in pairs:
        node, twin = pair.converted.producer(), pair.reference.producer()
        if node is None or twin is None or node.op_type != twin.op_type:
            continue
        if precisions[node] is Precision.FP32 and any(map(_differ, node.inputs, twin.inputs)):
            sources = [by_value[x] for x in node.inputs if x in by_value]
            found.update(source.reference for source in sources)
            # Straight after an int8 node, the edit is what puts that node's result right.
            if not any(precisions[source.owner].is_quantized for source in sources):
                found.add(pair.reference)
    return found


def _differ(first: ir.Value | None, second: ir.Value | None) -> bool:
    new, old = stored_tensor(first), stored_tensor(second)
    if new is None or old is None or new is old or not is_fp32(first):
        return False
    return not np.array_equal(new.numpy(), old.numpy(), equal_nan=True)


def _misled_by_exact_inputs(value_stats: ValueStats) -> bool:
    own, accumulated = value_stats.own.sqnr_db, value_stats.accumulated.sqnr_db
    if own is None or accumulated is None:
        return False
    return own < min(accumulated, 2 * _POOR_DB) - _TELLTALE_DB


def undone_downstream(stats: Mapping[Pair, ValueStats]) -> set[ir.Value]:
    """The reference values whose namesakes hold other numbers on purpose."""
    error = {x.reference: stats[x].accumulated.sqnr_db for x in stats if not x.is_adapter}
    passed: set[ir.Value] = set()
    for pair in filter(lambda x: _misled_by_exact_inputs(stats[x]), stats):
        limit = min((error[pair.reference] or 0) - _WORSE_DB, _POOR_DB)
        pending = [pair.reference]
        while pending:
            node = pending.pop().producer()
            for value in () if node is None else node.inputs:
                if value is None or value in passed or not is_fp32(value):
                    continue
                if (seen := error.get(value)) is None or seen < limit:
                    passed.add(value)
                    pending.append(value)
    return passed & error.keys()
