"""Image files as a model's input."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lpconvert.errors import SampleError
from lpconvert.samples.image_recipe import ImageRecipe
from lpconvert.samples.inputs import Input
from lpconvert.samples.stored import Index, reading

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 150_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
_ORIENTATION_TAG = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)


class ImageArray:
    """An image file, decoded when it is read."""

    def __init__(self, path: Path, recipe: ImageRecipe) -> None:
        self._path, self._recipe = path, recipe
        with self._open() as image:
            # Asking a PNG for its EXIF data decodes it, so ask only where the size depends on it.
            self.size = recipe.framing.output or self._resized(image)
        depth = 1 if recipe.channels == "grey" else 3
        shape = (depth, *self.size) if recipe.channels_first else (*self.size, depth)
        self.shape: tuple[int, ...] = (1, *shape) if recipe.has_batch_axis else shape
        self.dtype: np.dtype = np.dtype(np.uint8 if recipe.mean is None else np.float32)

    def read(self, index: Index = ()) -> np.ndarray:
        from PIL import ImageOps

        recipe, framing = self._recipe, self._recipe.framing
        with self._open() as image:
            size = self._resized(image)
            opaque = _opaque(ImageOps.exif_transpose(image))
            coloured = opaque.convert("L" if recipe.channels == "grey" else "RGB")
            resized = np.atleast_3d(np.asarray(coloured.resize(size[::-1], framing.resample)))
        resized = resized[..., ::-1] if recipe.channels == "bgr" else resized
        mean = np.array(recipe.mean or 0, np.float32)
        padding = mean if framing.in_corner else framing.padding
        pixels = np.full((*self.size, resized.shape[2]), padding, self.dtype)
        part, place = framing.overlap(size)
        pixels[place] = resized[part]
        if recipe.mean is not None:
            pixels = (pixels - mean) / np.array(recipe.std, np.float32)
        pixels = pixels.transpose(2, 0, 1) if recipe.channels_first else pixels
        return pixels.reshape(self.shape)[(*index, ...)]

    def shown(self) -> np.ndarray:
        """Which pixels are the image's, and not padding."""
        with self._open() as image:
            _, place = self._recipe.framing.overlap(self._resized(image))
        mask = np.zeros(self.size, bool)
        mask[place] = True
        return mask

    def _resized(self, image: "Image") -> tuple[int, int]:
        is_turned = image.getexif().get(_ORIENTATION_TAG) in _QUARTER_TURNS
        size = self._recipe.framing.resized(image.size if is_turned else image.size[::-1])
        if math.prod(size) > MAX_PIXELS:
            raise SampleError(
                f"{self._path} would be resized to {size[0]}x{size[1]}, past the limit of "
                f"{MAX_PIXELS:,} pixels."
            )
        return size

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


class PixelMask:
    """A detector's `pixel_mask`, at the image's size unless the input fixes another."""

    def __init__(self, image: ImageArray, spec: Input) -> None:
        self._image = image
        sides = zip((spec.dims or (None, None))[-2:], image.size, strict=True)
        self.shape = (1, *(size if isinstance(size, int) else own for size, own in sides))
        self.dtype = np.dtype(bool)

    def read(self, index: Index = ()) -> np.ndarray:
        sides = zip(self.shape[1:], self._image.size, strict=True)
        nearest = np.ix_(*(np.arange(size) * own // size for size, own in sides))
        return self._image.shown()[nearest][None][(*index, ...)]


def _opaque(image: "Image") -> "Image":
    """Eight bits a channel, with anything transparent shown over white."""
    from PIL import Image

    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip, not scale
        return Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
