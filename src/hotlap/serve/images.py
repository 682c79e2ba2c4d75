"""The images of a chat. They come inside the request, and nothing is fetched or read from a file."""

import base64
import io
import re
from typing import Any

from hotlap.bench.images import FORMATS, as_shown
from hotlap.errors import describe

# A few bytes can stand for a large image, and a processor enlarges a small one.
MOST_IMAGES = 16
MOST_PIXELS = 2**26  # of a request's images together

_DATA_URL = re.compile(r"data:[^,]*;base64,(.*)", re.DOTALL)


def file_in(url: str) -> bytes:
    if not (found := _DATA_URL.fullmatch(url)):
        raise ValueError('the server fetches no URL: send the image itself, as "data:image/png;base64,..."')
    try:
        return base64.b64decode(found[1], validate=True)
    except ValueError:
        raise ValueError("an image's data is not base64: encode the file, without line breaks") from None


def decoded(files: list[bytes]) -> list[Any]:
    """Raises `ValueError` for any that is refused."""
    from PIL import Image, UnidentifiedImageError

    if len(files) > MOST_IMAGES:
        raise ValueError(f"it has {len(files)} images, and the limit is {MOST_IMAGES}: send fewer")
    try:
        images = [Image.open(io.BytesIO(file), formats=FORMATS) for file in files]  # It reads only their headers.
        if sum(image.width * image.height for image in images) <= MOST_PIXELS:
            return [as_shown(image) for image in images]
    except Image.DecompressionBombError:
        pass
    except UnidentifiedImageError:
        raise ValueError(f"an image is in no known format: send one in {', '.join(FORMATS)}") from None
    except Exception as error:  # A decoder may raise anything.
        raise ValueError(f"an image cannot be read ({describe(error)}): send a whole file") from None
    raise ValueError(f"its images have over {MOST_PIXELS:,} pixels: scale them down")
