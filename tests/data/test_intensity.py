"""Images of over 8 bits, and files with several frames, as far as the batches."""

import io
import itertools

import cv2
import numpy as np
import pytest
from deep_files import netpbm, tiff
from PIL import Image, ImageOps

from lockstep.data.audit import audit
from lockstep.data.decode import Unreadable, open_picture
from lockstep.data.intensity import SIXTEEN_BITS, UNIT, IntensityRange, Remark
from lockstep.data.range_finding import DeepImages
from lockstep.data.samples import Samples
from lockstep.data.sources.own_dataset import CellStore
from lockstep.support.errors import UsageError

LEVELS = np.random.default_rng(0).integers(0, 256, (33, 40, 3))
TEN_BITS = IntensityRange(3, 1023)  # so that a level is four values
VALUES = 3 + 4 * LEVELS


def saved(values, kind, **options):
    buffer = io.BytesIO()
    Image.fromarray(values).save(buffer, kind, **options)
    return buffer.getvalue()


def by_opencv(values, extension, *options):
    return cv2.imencode(extension, values.astype(np.uint16)[..., [2, 1, 0, 3][: values.shape[2]]], options)[1].tobytes()


def samples_of(files):
    return Samples.of(CellStore(files.__getitem__, "set", None), np.zeros(len(files)), ["one"])


def scenes(low, high, dtype, count=24):
    """Smooth images, each with the whole range."""
    generator = np.random.default_rng(1)
    waves = [np.sin(np.arange(32) * 0.3 + generator.uniform(0, 6)) + generator.random((32, 32)) for _ in range(count)]
    return [(low + (high - low) * (wave - wave.min()) / np.ptp(wave)).astype(dtype) for wave in waves]


def found(images, inherited=None):
    return DeepImages.of(samples_of([tiff(image) for image in images])).best_range(inherited)


@pytest.mark.parametrize("dtype", ["u2", "i2", "u4", "i4", "f4", "f8"])
def test_every_layout_of_tiff_gives_the_same_bytes(dtype):
    for order, compressed in itertools.product("<>", [False, True]):
        options = {"order": order, "compressed": compressed}
        grey = open_picture(tiff(VALUES[..., 0].astype(dtype), **options), intensity=TEN_BITS)
        assert (grey.pixels() == LEVELS[..., :1]).all(), options
        for planar in (False, True):
            colour = open_picture(tiff(VALUES.astype(dtype), planar=planar, **options), intensity=TEN_BITS)
            assert np.array_equal(colour.pixels(), LEVELS), (options, planar)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(VALUES[..., 0].astype(np.uint16), "PNG"), LEVELS[..., :1]),
        (netpbm(VALUES[..., 0]), LEVELS[..., :1]),
        (by_opencv(VALUES, ".png"), LEVELS),
        (by_opencv(VALUES, ".jp2", cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000), LEVELS),
        (netpbm(VALUES), LEVELS),
        (by_opencv(np.dstack([VALUES, np.full(VALUES.shape[:2], 65535)]), ".png"), LEVELS),
        (by_opencv(np.dstack([VALUES, np.zeros(VALUES.shape[:2])]), ".png"), 255),
    ],
    ids=["grey png", "pgm", "colour png", "jpeg 2000", "ppm", "opaque", "transparent"],
)
def test_other_deep_formats(data, expected):
    assert (open_picture(data, intensity=TEN_BITS).pixels() == expected).all()


@pytest.mark.parametrize("values", [LEVELS, LEVELS[..., 0]], ids=["colour", "grey"])
def test_a_netpbm_header_says_what_is_white(values):
    pixels = open_picture(netpbm(4 * values, white=1020), intensity=SIXTEEN_BITS).pixels()
    assert (pixels == np.atleast_3d(values)).all()


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_deep_images_are_turned_upright(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(saved(LEVELS.astype("u1"), "PNG", exif=exif)))))
    grey = VALUES[..., 0].astype(np.uint16)
    for data in (saved(grey, "PNG", exif=exif), *(tiff(grey, order=order, orientation=orientation) for order in "<>")):
        assert np.array_equal(open_picture(data, intensity=TEN_BITS).pixels()[..., 0], upright[..., 0])
    for planar in (False, True):
        data = tiff(VALUES.astype(np.uint16), planar=planar, orientation=orientation)
        assert np.array_equal(open_picture(data, intensity=TEN_BITS).pixels(), upright)


def test_extreme_values():
    def levels(values, dtype, *bounds):
        picture = open_picture(tiff(np.array([values], dtype)), intensity=IntensityRange(*bounds))
        return picture.pixels()[0, :, 0].tolist()

    assert levels([np.nan, -np.inf, np.inf, -30, -21, 3e38], "f4", -25, -5) == [0, 0, 255, 0, 51, 255]
    assert levels([4_000_000_000, 4_000_000_001, 4_000_000_005], "u4", 4e9, 4e9 + 5) == [0, 51, 255]
    assert levels([-1000, -200, 3000], "i2", -1000, 3000) == [0, 51, 255]


@pytest.mark.parametrize("dtype", ["u2", "f8"])
def test_a_damaged_deep_file_is_unreadable_and_prints_nothing(dtype, capfd):
    whole = tiff(VALUES.astype(dtype), compressed=True)
    for data in (whole[:8] + bytes(50) + whole[58:], by_opencv(VALUES, ".png")[:2000]):
        with pytest.raises(Unreadable):
            open_picture(data, intensity=TEN_BITS)
    assert "TIFF" not in capfd.readouterr().err


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP", "PPM", "JPEG", "JPEG2000"])
def test_a_range_leaves_eight_bits_alone(kind):
    data = saved(LEVELS.astype(np.uint8), kind)
    picture = open_picture(data, intensity=TEN_BITS)
    assert np.array_equal(picture.pixels(), Image.open(io.BytesIO(data)))
    assert picture.remarks == 0


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (50, 1020, "u2"),
        (0, 120, "u2"),
        (0, 4095, "u2"),
        (-1000, 3000, "i2"),
        (100_000, 900_000, "i4"),
        (270, 310, "f4"),
        (-25, -5, "f4"),
        (0, 1.02, "f4"),
        (1e-9, 3e-9, "f8"),
    ],
)
def test_the_range_runs_from_the_lowest_value_to_the_highest(low, high, dtype):
    assert found(scenes(low, high, dtype)).bounds == pytest.approx((low, high), rel=1e-4, abs=0)


@pytest.mark.parametrize(
    ("high", "dtype", "white"), [(60000, "u2", 65535), (0.9, "f4", 1), (240, "f4", 255), (2e9, "i4", 2**31 - 1)]
)
def test_a_set_that_uses_the_range_of_its_type_keeps_its_bytes(high, dtype, white):
    images = scenes(high / 10, high, dtype)
    deep = DeepImages.of(samples_of([tiff(image) for image in images]))
    intensity = deep.marked(deep.best_range())
    assert (intensity.bounds, intensity.is_implied) == ((0, white), True)
    files = [tiff(images[0]), *([by_opencv(np.dstack(images[:3]), ".png")] if dtype == "u2" else [])]
    for data in files:
        assert np.array_equal(open_picture(data, intensity=intensity).pixels(), open_picture(data).pixels())


@pytest.mark.parametrize("fault", ["hot pixels", "dead column", "no data", "gaps", "a stray image"])
def test_faults_of_a_sensor_do_not_stretch_the_range(fault):
    images = scenes(100, 1000, "f4", count=60)
    for image in images:
        if fault == "hot pixels":
            image[::9, ::7] = 60000
        elif fault == "dead column":
            image[:, 5] = -20000
        elif fault == "no data":
            image[:8] = -9999
            image[-4:] = -3.4e38
        elif fault == "gaps":
            image[:8] = np.nan
            image[-4:] = np.inf
    if fault == "a stray image":
        images[7] *= 50
    assert found(images).bounds == pytest.approx((100, 1000), abs=5)


def test_small_bright_objects_are_not_taken_for_hot_pixels():
    images = [np.tile(image, (4, 4)) for image in scenes(90, 110, "u2")]
    for index, image in enumerate(images):
        image[41:44, 41:44] = 1500 * (1 + index % 2)
    assert found(images).high == 3000


def test_sets_of_several_types():
    photos = scenes(0, 255, "u1")
    assert found([*photos, *scenes(0, 9000, "u2", count=1)]) == SIXTEEN_BITS  # one dark photo
    assert found([*photos, *scenes(0, 1023, "u2", count=4)]).bounds == (0, 1023)
    assert found([*scenes(0, 1, "f4"), *scenes(0, 65535, "u2")]) is None  # each fills its own


def test_images_of_one_value_keep_the_range_of_their_type():
    assert found([np.zeros((8, 8), "u2")] * 3) == SIXTEEN_BITS
    assert found([np.full((8, 8), np.nan, "f4")] * 3) == UNIT


def test_an_inherited_range_is_kept_where_the_images_fit(messages):
    assert found(scenes(200, 900, "u2"), TEN_BITS) == TEN_BITS
    for low, high in ((0, 4095), (10, 60)):
        assert found(scenes(low, high, "u2"), TEN_BITS).bounds == (low, high)
        assert "--intensity-range 3 1023" in messages()


@pytest.mark.parametrize("bounds", [(5, 5), (0, np.nan), (0, np.inf), (-1e308, 1e308), (0, 1e-320)])
def test_a_range_must_have_a_width(bounds):
    with pytest.raises(UsageError, match="--intensity-range"):
        IntensityRange.given(bounds)


@pytest.mark.parametrize(
    ("low", "high", "remark"), [(0, 1060, 0), (2000, 4000, Remark.OUTSIDE_RANGE), (3, 9, Remark.FLATTENED)]
)
def test_an_image_in_other_units_is_noticed(low, high, remark):
    assert open_picture(tiff(scenes(low, high, "f4")[0]), intensity=TEN_BITS).remarks == Remark.DEEP | remark


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_further_frames_are_noticed_and_the_first_is_read(kind):
    first = np.full((8, 8, 3), 200, np.uint8)
    picture = open_picture(saved(first, kind, save_all=True, append_images=[Image.new("RGB", (8, 8))]))
    assert picture.remarks == Remark.MORE_FRAMES
    assert np.abs(picture.pixels().astype(int) - 200).max() < 3
    assert open_picture(saved(first, kind)).remarks == 0


def test_check_tells_deep_images_apart_and_finds_their_copies(messages):
    counts = scenes(0, 120, "u2", count=4)
    colours = [np.dstack([image] * 3) for image in counts]
    photo = LEVELS[..., 0].astype(np.uint8)
    train = [*map(tiff, [*counts, *colours[:2], *scenes(270, 310, "f4", count=4)]), saved(photo, "PNG")]
    val = [saved(counts[2], "PNG"), tiff(colours[3]), tiff(photo.astype(np.uint16) * 257)]
    findings = audit({"train": samples_of(train), "val": samples_of(val)})
    leaks = [[copy["path"] for copy in copies] for copies in findings["across_splits"]]
    assert leaks == [["set[2]", "set[0]"], ["set[10]", "set[2]"]]
    assert findings["harmless_copies"] == 0
    assert "intensity range 0 to 310" in messages()
