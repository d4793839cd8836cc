"""How an image is resized, and then cropped or padded."""

from dataclasses import dataclass, replace
from typing import Literal

Size = tuple[int, int]
"""Height and width."""
PartialSize = tuple[int | None, int | None]

# By the numbers that Pillow gives them.
FILTERS = ("nearest", "Lanczos", "bilinear", "bicubic", "box", "Hamming")
_LETTERBOX_GREY = 114  # what the YOLO family is trained with


@dataclass(frozen=True)
class Framing:
    rule: Literal["exact", "cover", "inside"] = "exact"
    """Whether the image takes `size`, or keeps its aspect ratio and covers it or fits inside."""
    size: PartialSize = (None, None)
    longest: int | None = None
    """A limit on the longer side."""
    frame: Size | None = None
    """What the resized image is cropped or padded to."""
    in_corner: bool = False
    """At the frame's top left, with zeros around it once it is normalised. Else in the centre."""
    resample: int = FILTERS.index("bilinear")
    multiple: int = 1
    """What the resized sides are rounded down to."""

    @property
    def output(self) -> Size | None:
        """None if that depends on the image."""
        return self.frame or (_both(self.size) if self.rule == "exact" else None)

    @property
    def fit(self) -> str:
        """The nearest choice of --image-fit."""
        if self.frame is None:
            return "stretch" if self.rule == "exact" else "letterbox"
        return "letterbox" if self.rule == "inside" or self.in_corner else "crop"

    @property
    def padding(self) -> int:
        """The pixels around an image in the centre."""
        return _LETTERBOX_GREY if self.rule == "inside" else 0

    def resized(self, image: Size) -> Size:
        height, width = (max(self.multiple, x - x % self.multiple) for x in self._scaled(image))
        return height, width

    def _scaled(self, image: Size) -> Size:
        (height, width), (to_height, to_width) = image, self.size
        if not to_height or not to_width:
            scaled_height = round(height * to_width / width) if to_width else height
            scaled_width = round(width * to_height / height) if to_height else width
            return to_height or scaled_height, to_width or scaled_width
        if self.rule == "exact":
            return to_height, to_width
        if self.rule == "inside":
            is_taller = height * to_width > width * to_height
            return Framing(size=(to_height, None) if is_taller else (None, to_width)).resized(image)
        height, width = (
            max(to_height, height * to_width // width),
            max(to_width, width * to_height // height),
        )
        if self.longest and max(height, width) > self.longest:
            return Framing("inside", (self.longest, self.longest)).resized(image)
        return height, width

    def overlap(self, resized: Size) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """The part of a resized image that shows, and its place in the frame."""
        parts, places = [], []
        for side, frame in zip(resized, self.frame or resized, strict=True):
            margin, shown = 0 if self.in_corner else abs(side - frame) // 2, min(side, frame)
            if self.fit == "crop" and side < frame:
                margin = (frame - side + 1) // 2  # transformers puts the odd row first
            moved, whole = slice(margin, margin + shown), slice(shown)
            parts.append(moved if side > frame else whole)
            places.append(whole if side > frame else moved)
        return tuple(parts), tuple(places)

    def fitted(self, wanted: PartialSize, fit: str | None) -> "Framing":
        """As like this one as it can be, with the sides and the fit that are given."""
        own = self.output
        agrees = all(x in (None, side) for x, side in zip(wanted, own or (0, 0), strict=True))
        size = own if agrees else _both(wanted)
        if agrees and (size is None or fit in (None, self.fit)):
            return self
        if size is None or (fit or self.fit) == "stretch":
            return Framing(size=size or wanted, resample=self.resample)
        if (fit or self.fit) == "letterbox":
            return Framing("inside", size, None, size, self.in_corner or not fit, self.resample)
        if self.fit != "crop" or own is None:
            return Framing("cover", size, None, size, resample=self.resample)
        # The crop keeps its share of the image.
        sides = zip(self.size, size, own, strict=True)
        height, width = (x and max(1, round(x * new / old)) for x, new, old in sides)
        return replace(self, size=(height, width), longest=None, frame=size)

    def describe(self) -> str:
        text = f"{self._resizing()} ({FILTERS[self.resample]})" if any(self.size) else "not resized"
        text += f", in multiples of {self.multiple}" * (self.multiple > 1)
        if self.frame is None:
            return text
        frame = "x".join(map(str, self.frame))
        if self.in_corner:
            return f"{text}, at the top left of {frame} zeros"
        if self.rule == "inside":
            return f"{text}, centred on grey {self.padding}"
        return f"{text}, centre crop {frame}"

    def _resizing(self) -> str:
        height, width = self.size
        if not height or not width:
            return f"height {height}" if height else f"width {width}"
        if self.rule == "cover" and height == width:
            return f"shorter side {height}" + f", longer up to {self.longest}" * bool(self.longest)
        verb = {"exact": "stretched to", "cover": "scaled to cover", "inside": "scaled to fit"}
        return f"{verb[self.rule]} {height}x{width}"


def _both(size: PartialSize) -> Size | None:
    height, width = size
    return (height, width) if height and width else None
