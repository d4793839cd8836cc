"""How images become an input's arrays: by the options, the input itself and the model's config."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lpconvert.errors import ConfigError, SampleError
from lpconvert.samples.framing import Framing
from lpconvert.samples.image_config import ImageConfig, image_config
from lpconvert.samples.inputs import Dim, Input
from lpconvert.samples.preprocessor import PreprocessorConfig
from lpconvert.settings.options import SampleOptions
from lpconvert.wording import counted


@dataclass(frozen=True)
class ImageRecipe:
    """`mean` and `std` are on the scale of 0 to 255, in the order of the input's channels."""

    framing: Framing
    channels: str
    channels_first: bool
    has_batch_axis: bool
    # None keeps the pixels as bytes.
    mean: tuple[float, ...] | None
    std: tuple[float, ...]
    config: Path | None
    """The preprocessor config, if it was used."""
    notes: tuple[str, ...]

    def describe(self) -> str:
        text = f"{self.channels.upper()} images, {self.framing.describe()}, ".replace(
            "GREY", "Grey"
        )
        if self.mean is None or (not any(self.mean) and set(self.std) == {1}):
            return f"{text}from 0 to 255"
        mean, std = (",".join(f"{x / 255:.4g}" for x in each) for each in (self.mean, self.std))
        return text + ("from 0 to 1" if (mean, std) == ("0", "1") else f"mean {mean}, std {std}")


def image_recipe(spec: Input, options: SampleOptions, config_file: Path | None) -> ImageRecipe:
    """Options beat the input's shape and type, and those beat the config."""
    dims = spec.dims or (None,) * 4
    if len(dims) not in (3, 4) or spec.is_sequence or spec.dtype.hasobject:
        raise SampleError(
            f"images cannot feed the input '{spec.name}', which is {spec.describe()}. "
            "Prepare them with --loader."
        )
    channels_first = (options.image_layout or _layout(spec, dims[-3:])) == "nchw"
    depth, height, width = dims[-3:] if channels_first else (dims[-1], *dims[-3:-1])
    found, notes = _config(config_file)
    config = found or ImageConfig()
    colours = "bgr" if config.is_bgr else "rgb"
    channels = options.image_channels or ("grey" if depth == 1 else colours)
    fixed = _fixed(height), _fixed(width)
    framing = config.framing.fitted(options.image_size or fixed, options.image_fit)
    names_size = any(config.framing.size) or config.framing.frame
    if names_size and config.framing.fitted(fixed, None) != config.framing:
        notes.append(
            f"{config_file} asks for images {config.framing.describe()}, but the input "
            f"'{spec.name}' is {spec.describe()}. They got the input's size."
        )
    if options.image_fit and framing.output is None:
        notes.append("--image-fit had no effect, since no size is fixed. Add --image-size.")
    mean, std = _normalisation(spec, options, channels, config, config_file)
    used = config_file if found else None
    return ImageRecipe(
        framing, channels, channels_first, len(dims) == 4, mean, std, used, tuple(notes)
    )


def _config(path: Path | None) -> tuple[ImageConfig | None, list[str]]:
    if path is None:
        return None, []
    config = image_config(PreprocessorConfig(path))
    return config, list(config.notes) if config else [f"{path} says nothing of images."]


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
    spec: Input, options: SampleOptions, channels: str, config: ImageConfig, path: Path | None
) -> tuple[tuple[float, ...] | None, tuple[float, ...]]:
    given = *options.image_mean, *options.image_std
    if spec.dtype.kind in "iu":
        if given:
            raise ConfigError(
                f"the input '{spec.name}' is {spec.describe()}, so it takes pixels as they are. "
                "Leave out --image-mean and --image-std."
            )
        return None, (1.0,)
    depth, scale = 1 if channels == "grey" else 3, 1 if max(given, default=0) > 1 else 255

    def chosen(name: str, values: Sequence[float], saved: tuple[float, ...]) -> tuple[float, ...]:
        if values:
            if len(values) not in (1, depth) or not np.isfinite(values).all():
                raise ConfigError(
                    f"--image-{name} needs one number"
                    + (f", or one for each of {depth} channels." if depth > 1 else ".")
                )
            return tuple(scale * x for x in values)
        if len(set(saved)) > 1 and len(saved) != depth:
            raise SampleError(
                f"'image_{name}' in {path} has {len(saved)} numbers, but the images have "
                f"{counted(depth, 'channel')}. Give --image-mean and --image-std."
            )
        return saved[:1] if len(set(saved)) == 1 else saved[:: -1 if channels == "bgr" else 1]

    # Without a config, a mean on the scale of 0 to 255 is all that is done to the pixels.
    default_std = (float(scale),) if config == ImageConfig() else config.std
    mean = chosen("mean", options.image_mean, config.mean)
    std = chosen("std", options.image_std, default_std)
    if min(std) <= 0:
        raise ConfigError("--image-std must be above zero.")
    return mean, std
