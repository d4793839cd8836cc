"""What a preprocessor config asks of an image."""

from dataclasses import dataclass, field, replace

from lpconvert.samples.framing import FILTERS, Framing, Size
from lpconvert.samples.preprocessor import PreprocessorConfig

_IMAGE_KEYS = (
    *("do_resize", "size", "max_size", "resample", "do_center_crop", "crop_size", "crop_pct"),
    *("do_rescale", "rescale_factor", "image_mean", "image_std", "do_flip_channel_order"),
    "pad_size",
)
# Defaults that a config leaves to its processor's class.
_SQUARE_BEFORE_CROP = "DeiT|Beit|EfficientNet|Flava"
_SHORTER_SIDE = "Detr|ConditionalDetr|DeformableDetr|Yolos|CLIP|Bit|Mobile"
_CROP_SHARE_CLASSES, _CROP_SHARE = "ConvNext|Levit", 0.875
_CONVNEXT_STRETCHES_FROM = 384
_YOLOS_PATCH = 16


@dataclass(frozen=True)
class ImageConfig:
    """`mean` and `std` are on the scale of 0 to 255, with red first."""

    framing: Framing = field(default_factory=Framing)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (255.0,)
    is_bgr: bool = False
    notes: tuple[str, ...] = ()


def image_config(config: PreprocessorConfig) -> ImageConfig | None:
    """None if it says nothing of images."""
    values = config.values
    if not values.keys() & set(_IMAGE_KEYS):
        return None
    factor = 1.0
    if config.switch("do_rescale", True):
        factor = config.number("rescale_factor", 1 / 255, above=0)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    if config.switch("do_normalize", not config.is_for("MobileViT")):
        mean, std = config.numbers("image_mean", 0), config.numbers("image_std", 1, above=0)
    framing = _framing(config)
    applied = {
        "do_normalize": "image_mean" in values,  # otherwise only its class knows by what
        "do_resize": "size" in values,
        "do_center_crop": framing.output is not None,
        # With a longest edge and no size to pad to, it pads only to the largest of a batch.
        "do_pad": framing.in_corner or framing.longest is not None,
        "ensure_multiple_of": values.get("ensure_multiple_of") == 1,
    }
    keys = [key for key, done in (dict.fromkeys(_IMAGE_KEYS, True) | applied).items() if done]
    return ImageConfig(
        framing,
        tuple(x / factor for x in mean),
        tuple(x / factor for x in std),
        config.switch("do_flip_channel_order", False),
        tuple(config.not_applied(keys)),
    )


def _framing(config: PreprocessorConfig) -> Framing:
    values, crop = config.values, None
    if "crop_size" in values and config.switch("do_center_crop", True):
        crop = _height_and_width(config, "crop_size")
    framing = Framing()
    if "size" in values and config.switch("do_resize", True):
        framing = _with_crop_share(config, _resizing(config, is_cropped=bool(crop)))
    if crop and crop != framing.output:
        framing = replace(framing, frame=crop)
    if "pad_size" in values and not framing.frame and config.switch("do_pad", True):
        framing = replace(framing, frame=_height_and_width(config, "pad_size"), in_corner=True)
    resample = values.get("resample", framing.resample)
    if resample not in range(len(FILTERS)):
        raise config.invalid("resample", "the number of one of Pillow's filters, 0 to 5")
    return replace(framing, resample=int(resample))


def _resizing(config: PreprocessorConfig, *, is_cropped: bool) -> Framing:
    size, longest = config.values["size"], config.values.get("max_size")
    if not isinstance(size, dict | list):  # older configs have one number, with either meaning
        is_shorter_side = config.is_for(f"{_SHORTER_SIDE}|{_CROP_SHARE_CLASSES}") or (
            (is_cropped or longest or "crop_pct" in config.values)
            and not config.is_for(_SQUARE_BEFORE_CROP)
        )
        size = {"shortest_edge": size} if is_shorter_side else size
    sides = {}
    if isinstance(size, dict):
        sides = {key: config.whole("size", x) for key, x in size.items() if x is not None}
    if shortest := sides.get("shortest_edge"):
        longest = sides.get("longest_edge") or (longest and config.whole("max_size", longest))
        multiple = _YOLOS_PATCH if config.is_for("Yolos") else 1
        return Framing("cover", (shortest, shortest), longest or None, multiple=multiple)
    if longest := sides.get("longest_edge"):
        return Framing("inside", (longest, longest))
    if sides.keys() == {"max_height", "max_width"}:
        return Framing("inside", (sides["max_height"], sides["max_width"]))
    return Framing("exact", _height_and_width(config, "size"))


def _with_crop_share(config: PreprocessorConfig, framing: Framing) -> Framing:
    """With `crop_pct`, the size is that of a crop from a larger image."""
    height, width = framing.size
    has_share = "crop_pct" in config.values or config.is_for(_CROP_SHARE_CLASSES)
    if not (has_share and height and width):
        return framing
    if config.is_for("ConvNext") and height >= _CONVNEXT_STRETCHES_FROM:
        return Framing("exact", framing.size)
    if (share := config.number("crop_pct", _CROP_SHARE, above=0)) > 1:
        raise config.invalid("crop_pct", "a share of at most 1")
    return Framing("cover", (int(height / share), int(width / share)), frame=(height, width))


def _height_and_width(config: PreprocessorConfig, key: str) -> Size:
    size = config.values[key]
    if isinstance(size, dict):
        size = [size.get("height"), size.get("width")]
    sides = size if isinstance(size, list) else [size, size]
    if len(sides) != 2 or None in sides:
        raise config.invalid(key, "a height and a width")
    return config.whole(key, sides[0]), config.whole(key, sides[1])
