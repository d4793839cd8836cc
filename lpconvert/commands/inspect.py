"""The inspect command, which runs nothing and so imports little."""

from contextlib import suppress

import onnx
import onnx_ir as ir

from lpconvert.commands.destinations import check_destinations, describe_file, write_reports
from lpconvert.errors import ModelError, naming_memory_errors
from lpconvert.evaluate.op_precisions import count_ops, describe_nodes
from lpconvert.graph.inference import infer_types
from lpconvert.model_io import ModelSource, load_model
from lpconvert.progress import stage
from lpconvert.results import HowMeasured, Report
from lpconvert.settings.config import Config
from lpconvert.version import versions


@naming_memory_errors()
@stage("Inspecting")
def inspect(path: ModelSource, config: Config) -> Report:
    file = load_model(path)
    check_destinations(config.settings.report, file.files)
    infer_what_can_be(file.model)
    nodes = describe_nodes(file.model, None)
    report = Report(
        command="inspect",
        passed=None,
        changed=False,
        original=None,
        model=describe_file(file),
        measured=HowMeasured("none", 0, "none", "cpu", "inspect does not run the model."),
        ops=count_ops(nodes),
        nodes=nodes,
        versions=versions(),
    )
    write_reports(report, config.settings.report)
    return report


def infer_what_can_be(model: ir.Model) -> None:
    """A broken model still gets its table, with `other` for what cannot be typed."""
    with suppress(ModelError, ValueError, onnx.shape_inference.InferenceError):
        model.graph.sort()
        infer_types(model)
