"""A report with every part filled in."""

from dataclasses import replace

from lpconvert.results import (
    Check,
    Continuation,
    Evidence,
    Fallback,
    FusionResult,
    HowMeasured,
    ModelFile,
    NodeResult,
    OutputResult,
    Report,
    SamplesRead,
    SearchResult,
)

AWKWARD_NAMES = [
    "</script><script>errors.push('ran')</script>",
    "<!--<script>",
    "=1+1",
    "@SUM(A1)",
    "a|b",
    "[bold red]x[/] :smile:",
    "\x1b[2J\x9b\x07",
    "a\u202eb\r\nc\0\uffff",
    "``` **a** [b](c) &amp; \\",
    "{{ 7 * 7 }} \"']]>",
]


def counts(**given):
    return {"fp32": 0, "fp16": 0, "bf16": 0, "int8": 0, "other": 0} | given


def full_report(name="/layer/MatMul", **changes):
    """`name` stands wherever a user's text can."""
    file = ModelFile(f"{name}.onnx", 2_000_000, "0123456789abcdef", 17)
    report = Report(
        command="fp16",
        passed=False,
        changed=True,
        original=file,
        model=replace(file, path="model.fp16.onnx", size_bytes=1_000_000),
        size_ratio=0.5,
        target="cuda",
        measured=HowMeasured("eval", 8, "emulated", "cpu", "On 8 evaluation samples.", 0.9, 1.5),
        sources={"eval": SamplesRead(name, 8, 8, {".mp3": 2}, "Mono audio", name)},
        outputs=[
            OutputResult("ids", equal_share=0.9999),
            OutputResult(name, 31.25, 0.9996, 0.125, 0.75, None, 2, 1, [40.0, None, 30.0]),
        ],
        continuations=[Continuation(name, f"a{name}", f"b{name}", 24, 3)],
        checks=[
            Check("min_sqnr", name, 40.0, 31.25, False, f"Output {name} has 31.2 dB, under 40."),
            Check("max_size", None, 0.6, 0.5, True, "The size is 0.50 of the original."),
        ],
        warnings=[f"Op {name} is in no list."],
        ops={"MatMul": counts(fp16=1), "Softmax": counts(fp32=2), name: counts(other=1)},
        fusions=[FusionResult("linear_lstm", name, [name], "refused", "shared", f"See {name}.")],
        search=SearchResult(5, 20.0, 31.25, [Fallback([name, "b"], "fp32", "fp16", 11.25)]),
        first_overflow=name,
        worst_nodes=[name],
        nodes=[
            NodeResult(
                name,
                "MatMul",
                "fp16",
                "allow",
                "MatMul is on the allow list.",
                kernel="MatMulIntegerToFloat",
                scales={name: {"scale": 0.5, "zero_point": 3}},
                evidence=Evidence(-1e5, 20.0, 0.655, 3, 1, 35.5, 33.0),
            ),
            NodeResult("a", "Softmax", "fp32", "deny", f"Softmax follows {name}."),
            NodeResult("b", "Softmax", "fp32", "budget", "The search kept it.", storage="fp16"),
            NodeResult("c", name, "other", "not_float", "It holds no floats."),
        ],
        versions={"lpconvert": "0.1.0"},
        config={"exclude_nodes": [name], "min_sqnr": 40.0},
    )
    return replace(report, **changes)
