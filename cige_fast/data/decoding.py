"""From an image file to the pixels that a viewer shows.

Pillow decodes, as it is safe across threads and forks. A file that it refuses gets a second try:
by tifffile, by libheif, or by Pillow again without the metadata that it stumbled on. The
commonest file, an upright colour JPEG, goes through simplejpeg, which gives the same pixels
straight in an array.
"""

import io
from typing import IO

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError

from cige_fast.base.extras import require
from cige_fast.data import metadata

# Pillow's name and the files' endings. Not EPS and the like, for which Pillow runs other programs.
FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png", ".apng"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "JPEG2000": (".jp2",),
    "PPM": (".pbm", ".pgm", ".pnm", ".ppm"),
    "TIFF": (".tif", ".tiff"),
    "TGA": (".tga",),
    "HEIC": (".heic", ".heif"),
}
_PILLOW_FORMATS = [name for name in FORMATS if name != "HEIC"]
_TIFF_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_HEIC_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)  # a TIFF's photometric interpretations
_TURNS: dict[object, Image.Transpose] = {  # what makes each EXIF orientation upright
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_BAND_PIXELS = 2**18  # copied out of Pillow at once: few enough to stay in cache

# Pillow loads its plugins on first use, which threads would race for.
Image.init()


def decode(file: IO[bytes]) -> np.ndarray:
    """The first frame of a whole file, as a writable uint8 [H, W, 3] array."""
    if not (hasattr(file, "seekable") and file.seekable()):
        file = io.BytesIO(file.read())
    try:
        return _shown(_opened(file))
    except (MemoryError, Image.DecompressionBombError):
        raise
    except Exception as error:
        file.seek(0)
        return _shown(_second_try(file.read(), error))


def pixels_of(image: Image.Image) -> np.ndarray:
    """A PIL image as a writable uint8 [H, W, 3] array."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        only_opened = image.tile and image.tell() == 0
        if only_opened and image.fp is not None:
            return decode(image.fp)
    return _shown(image)


def _opened(file: IO[bytes]) -> Image.Image:
    # Given a path, Pillow would map the file, and then it scrambles TIFFs that are turned.
    image = Image.open(file, formats=_PILLOW_FORMATS)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        in_planes = image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        if in_planes and image.info["compression"] == "raw" and _tiff_bits(image) > 8:
            raise ValueError("Pillow reads uncompressed planes as bytes, whatever their depth")
    return image


def _second_try(data: bytes, error: Exception) -> Image.Image:
    """The image in a file that Pillow refused with `error`, if there is another way to it."""
    if data.startswith(_TIFF_STARTS):
        return _through_tifffile(data)
    if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS:
        return require("pi_heif", "heic").open_heif(io.BytesIO(data)).to_pillow()
    try:
        if (bare := metadata.stripped(data)) is None:
            raise error
        image = _opened(io.BytesIO(bare.data))
    except UnidentifiedImageError:
        unknown = f"it is damaged, or in none of the formats {', '.join(FORMATS)}"
        raise ValueError(unknown if data else "the file is empty") from error
    if bare.exif:
        image.info["exif"] = bare.exif
    return image


def _through_tifffile(data: bytes) -> Image.Image:
    """A grey or RGB TIFF with samples of any type, in planes or interleaved."""
    import tifffile  # few files need it

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        if not tiff.pages:
            raise ValueError("the TIFF is truncated or damaged")
        page = tiff.pages.first
        is_plain = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
        channels = (3, 4) if page.photometric == _RGB else (1, 2)
        if not is_plain or page.samplesperpixel not in channels or page.imagedepth > 1:
            raise ValueError("the TIFF is damaged, or its samples are neither grey nor RGB")
        if Image.MAX_IMAGE_PIXELS and page.size > 2 * Image.MAX_IMAGE_PIXELS * channels[1]:
            raise ValueError(f"it is too large: {page.imagewidth}x{page.imagelength} pixels")
        values = page.asarray(maxworkers=1)
        orientation = page.tags.valueof(ExifTags.Base.Orientation)
    if page.axes.startswith("S"):
        values = np.moveaxis(values, 0, -1)
    if page.photometric == _RGB and values.dtype == np.uint16 and page.bitspersample == 16:
        pixels = (values >> 8).astype(np.uint8)  # as Pillow reads them when they are interleaved
    else:
        pixels = _as_bytes(values, page.bitspersample if values.dtype.kind == "u" else None)
    if page.photometric == _WHITE_IS_ZERO:
        np.atleast_3d(pixels)[..., 0] ^= 255
    image = Image.fromarray(np.ascontiguousarray(pixels))
    if image.mode == "RGBA" and page.extrasamples == (1,):  # the colours are premultiplied
        image = Image.frombytes("RGBa", image.size, image.tobytes())
    elif page.extrasamples == (0,):  # the last sample is not alpha
        image = image.convert("RGB")
    image.getexif()[ExifTags.Base.Orientation] = orientation or 1
    return image


def _shown(image: Image.Image) -> np.ndarray:
    """What a viewer shows: upright, in 8 bits, and on white where the image is transparent."""
    if (pixels := _plain_jpeg(image)) is not None:
        return pixels
    image.load()
    turn = _turn(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these
        image = _deep_grey(image)
    if turn is not None:
        image = image.transpose(turn)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))

    width, height = image.size
    if not width or not height:
        raise ValueError("it has no pixels")
    # All at once, Pillow and NumPy would make three copies of the whole image.
    pixels = np.empty((height, width, 3), np.uint8)
    rows = max(1, _BAND_PIXELS // width)
    for top in range(0, height, rows):
        band = image if rows >= height else image.crop((0, top, width, min(top + rows, height)))
        pixels[top : top + rows] = np.asarray(band if band.mode == "RGB" else band.convert("RGB"))
    return pixels


def _plain_jpeg(image: Image.Image) -> np.ndarray | None:
    """The pixels of an upright colour JPEG that has been opened and nothing more."""
    if type(image) is not JpegImagePlugin.JpegImageFile or image.mode != "RGB":
        return None
    is_untouched = image.tile and not image.decoderconfig  # `load` and `draft` change these
    if not is_untouched or image.fp is None or _turn(image) is not None:
        return None
    image.fp.seek(0)
    try:
        return simplejpeg.decode_jpeg(image.fp.read())
    except ValueError:  # it refuses slight damage, which Pillow reads as viewers do
        return None


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:  # viewers, too, show a photo whose EXIF block is beyond reading
        return None


def _tiff_bits(image: TiffImagePlugin.TiffImageFile) -> int:
    return image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0]


def _deep_grey(image: Image.Image) -> Image.Image:
    """A grey image of more than 8 bits, in 8."""
    values = np.asarray(image)
    bits = 16 if image.mode.startswith("I;16") or image.format in ("PPM", "PNG") else None
    inverted = False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bits = _tiff_bits(image) if bits else None
        inverted = image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    grey = _as_bytes(values, bits)
    if inverted:
        grey ^= 255
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _as_bytes(values: np.ndarray, bits: int | None) -> np.ndarray:
    """Samples scaled to uint8. `bits` is the depth of unsigned ones, if the file gives it."""
    low = values.min()
    high = values.max()
    if values.dtype.kind == "f":
        white = 1
    elif bits is not None and bits <= 16:
        white = 2**bits - 1
    else:  # signed and 32-bit integers have no scale of their own, and hold 8-bit or 16-bit values
        white = 255 if high <= 255 else 65535
    if not 0 <= low <= high <= white:
        raise ValueError(
            f"its {values.dtype.name} samples run from {low:g} to {high:g}, outside [0, {white}]"
        )
    return np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)
