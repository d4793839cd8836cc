"""What every fusion implements: match, refuse with a reason, and rewrite."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import onnx_ir as ir

from lpconvert.analysis.size_inference import Sizes
from lpconvert.graph.edit import Editor, remove_unused
from lpconvert.graph.walk import nodes_of
from lpconvert.plan import Precision


@dataclass(frozen=True)
class Match:
    """A fusion that a rule found. Finding it changes no result."""

    node: str
    """The name of the node that would result."""
    absorbed: Sequence[ir.Node]
    detail: str
    rewrite: Callable[[], ir.Node] | None
    """Returns the fused node, and may leave the absorbed ones unread. None if refused."""
    reason: str = "fused"
    edited: Sequence[ir.Node] = ()
    """Nodes that stay, but that the user's exclusion protects too."""
    variant: str = ""
    """Tells apart the matches at one anchor."""


@dataclass(frozen=True)
class Refusal:
    reason: str
    """A stable code, which docs/fusion.md lists."""
    detail: str

    def of(self, node: str, absorbed: Sequence[ir.Node]) -> Match:
        return Match(node, absorbed, self.detail, None, self.reason)


class Rule(ABC):
    """One instance makes one sweep over a prepared model."""

    kind: ClassVar[str]
    """Its name in reports and in targets' files."""
    anchor_ops: ClassVar[tuple[str, ...]] = ()
    precisions: ClassVar[tuple[Precision, ...]] = tuple(Precision)
    """The conversions that it helps. fp32 stands for the `fuse` command."""
    writes_runtime_ops: ClassVar[bool] = False
    """If so, it applies only with --runtime-ops, and for a target that lists it."""
    needs_listing: ClassVar[bool] = False
    """For standard ops that pay only on the targets that list it."""
    opset: ClassVar[int] = 0
    """The least that has the ops it writes."""
    depends_on_shapes: ClassVar[bool] = False
    """If so, it is also checked on other masks, batches and lengths than the samples have."""
    check_samples: ClassVar[int] = 2
    """Two show a slip in plain algebra."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.is_excluded: Callable[[ir.Node], bool] = lambda _: False
        """For a rule that can work round such a node. The driver refuses a match that holds one."""

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes(self.editor.model)

    def anchors(self) -> Iterable[ir.Node]:
        return nodes_of(self.editor.model, *self.anchor_ops)

    @abstractmethod
    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        """Best first. A later one is asked for only if those before it were not applied."""

    def tidy(self, written: Sequence[ir.Node]) -> None:
        """After a sweep that wrote these nodes."""
        remove_unused(self.editor.model)
