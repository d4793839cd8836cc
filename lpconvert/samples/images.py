"""Image files as a model's input."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lpconvert.errors import ConfigError, SampleError
from lpconvert.samples.inputs import Dim, Input
from lpconvert.samples.stored import Index, reading
from lpconvert.settings.options import SampleOptions

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
MAX_PIXELS = 150_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
_ORIENTATION_TAG = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)


@dataclass(frozen=True)
class ImageRecipe:
    """How an image becomes an array. `mean` and `std` are on the scale of 0 to 255."""

    height: int | None
    width: int | None
    channels: str
    channels_first: bool
    has_batch_axis: bool
    # None keeps the pixels as bytes.
    mean: tuple[float, ...] | None
    std: tuple[float, ...]


def image_recipe(spec: Input, options: SampleOptions) -> ImageRecipe:
    """Complete the options from the input's shape and type."""
    dims = spec.dims or (None,) * 4
    if len(dims) not in (3, 4) or spec.is_sequence or spec.dtype.hasobject:
        raise SampleError(
            f"images cannot feed the input '{spec.name}', which is {spec.describe()}."
        )
    channels_first = (options.image_layout or _layout(spec, dims[-3:])) == "nchw"
    depth, height, width = dims[-3:] if channels_first else (dims[-1], *dims[-3:-1])
    channels = options.image_channels or ("grey" if depth == 1 else "rgb")
    size = options.image_size or (_fixed(height), _fixed(width))
    mean, std = _normalisation(spec, options, 1 if channels == "grey" else 3)
    return ImageRecipe(*size, channels, channels_first, len(dims) == 4, mean, std)


def _fixed(size: Dim) -> int | None:
    return size if isinstance(size, int) else None


def _layout(spec: Input, dims: Sequence[Dim]) -> str:
    first, last = (size in (1, 3) or "channel" in str(size).lower() for size in (dims[0], dims[2]))
    if first == last:
        raise SampleError(
            f"the input '{spec.name}' is {spec.describe()}, which does not show where an image's "
            "channels go. Give --image-layout nchw or nhwc."
        )
    return "nchw" if first else "nhwc"


def _normalisation(
    spec: Input, options: SampleOptions, depth: int
) -> tuple[tuple[float, ...] | None, tuple[float, ...]]:
    mean, std = options.image_mean or (0.0,), options.image_std or (1.0,)
    if spec.dtype.kind in "iu":
        if options.image_mean or options.image_std:
            raise ConfigError(
                f"the input '{spec.name}' is {spec.describe()}, so it takes pixels as they are. "
                "Leave out --image-mean and --image-std."
            )
        return None, std
    for option, values in ("--image-mean", mean), ("--image-std", std):
        if len(values) not in (1, depth) or not np.isfinite(values).all():
            raise ConfigError(f"{option} needs one number, or one for each of {depth} channels.")
    if min(std) <= 0:
        raise ConfigError("--image-std must be above zero.")
    scale = 1 if max(*mean, *std) > 1 else 255
    return tuple(scale * x for x in mean), tuple(scale * x for x in std)


class ImageArray:
    """An image file, decoded when it is read."""

    def __init__(self, path: Path, recipe: ImageRecipe) -> None:
        self._path, self._recipe = path, recipe
        with self._open() as image:
            width, height = image.size
            # Asking a PNG for its EXIF data decodes it, so ask only where the size depends on it.
            if recipe.height is None or recipe.width is None:
                turned = image.getexif().get(_ORIENTATION_TAG) in _QUARTER_TURNS
                width, height = (height, width) if turned else (width, height)
        if recipe.height and not recipe.width:
            width = max(1, round(width * recipe.height / height))
        elif recipe.width and not recipe.height:
            height = max(1, round(height * recipe.width / width))
        self._height, self._width = recipe.height or height, recipe.width or width
        depth, size = 1 if recipe.channels == "grey" else 3, (self._height, self._width)
        shape = (depth, *size) if recipe.channels_first else (*size, depth)
        self.shape: tuple[int, ...] = (1, *shape) if recipe.has_batch_axis else shape
        self.dtype: np.dtype = np.dtype(np.uint8 if recipe.mean is None else np.float32)

    def read(self, index: Index = ()) -> np.ndarray:
        from PIL import Image, ImageOps

        recipe = self._recipe
        with self._open() as image:
            opaque = _opaque(ImageOps.exif_transpose(image))
            coloured = opaque.convert("L" if recipe.channels == "grey" else "RGB")
            resized = coloured.resize((self._width, self._height), Image.Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(resized, self.dtype))
        pixels = pixels[..., ::-1] if recipe.channels == "bgr" else pixels
        if recipe.mean is not None:
            pixels = (pixels - np.array(recipe.mean, np.float32)) / np.array(recipe.std, np.float32)
        pixels = pixels.transpose(2, 0, 1) if recipe.channels_first else pixels
        return pixels.reshape(self.shape)[(*index, ...)]

    @contextlib.contextmanager
    def _open(self) -> Iterator["Image"]:
        try:
            from PIL import Image
        except ImportError as error:
            raise SampleError(
                "reading images needs Pillow. Run: pip install 'lpconvert[images]'"
            ) from error
        too_large = SampleError(f"{self._path} has more than the limit of {MAX_PIXELS:,} pixels.")
        # Pillow warns of odd metadata, and of sizes below our limit.
        with reading(self._path), warnings.catch_warnings(action="ignore"):
            try:
                image = Image.open(self._path, formats=_FORMATS)
            except Image.DecompressionBombError as error:
                raise too_large from error
            except Image.UnidentifiedImageError as error:
                raise SampleError(f"{self._path} is not a JPEG, PNG, BMP or WebP image.") from error
            with image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                yield image


def _opaque(image: "Image") -> "Image":
    """Eight bits a channel, with anything transparent shown over white."""
    from PIL import Image

    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip, not scale
        return Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
