import numpy as np
import pytest
from PIL import Image

from nnet.data.image_files import Decoder
from nnet.errors import NnetError

GREY = Decoder(None, color=False, bgr=False)
LEVELS = np.arange(0, 240, 10).reshape(4, 6)


@pytest.mark.parametrize("ending", ["png", "tiff", "pgm"])
def test_the_upper_half_of_sixteen_bits_is_kept(tmp_path, ending):
    Image.fromarray((LEVELS * 256 + 255).astype(np.uint16)).save(path := tmp_path / f"deep.{ending}")
    np.testing.assert_array_equal(GREY.pixels(str(path))[:, :, 0], LEVELS.T)


@pytest.mark.parametrize(("ending", "shape"), [("jpg", (6, 4, 1)), ("png", (6, 4, 1)), ("tiff", (4, 6, 1))])
def test_only_a_tiff_is_turned_by_its_orientation(tmp_path, ending, shape):
    exif = Image.Exif()
    exif[274] = 6  # a quarter turn
    Image.fromarray(LEVELS.astype(np.uint8)).convert("RGB").save(path := tmp_path / f"turned.{ending}", exif=exif)
    assert GREY.pixels(str(path)).shape == shape


def test_postscript_is_not_run(tmp_path):
    Image.new("L", (6, 4)).save(path := tmp_path / "disguised.png", format="EPS")
    with pytest.raises(NnetError, match="it is PostScript"):
        GREY.pixels(str(path))
