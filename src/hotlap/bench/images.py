"""Reads the file of --image, and builds calls with it. Reading needs no torch, so a bad file is refused at once."""

import io
import warnings
from pathlib import Path
from typing import Any

from hotlap.errors import HotlapError, describe

# Pillow would hand some other formats, like EPS, to programs of their own.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def read_image(path: Path) -> Any:
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError:
        raise HotlapError("--image needs Pillow: pip install pillow") from None
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise HotlapError(f'--image "{path}" {problem}: give the file of a picture')
    try:
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            path.open("rb") as file,  # Given a path, Pillow maps a TIFF into memory, and scrambles a rotated one.
            Image.open(file, formats=FORMATS) as image,
        ):
            return as_shown(image)
    except HotlapError as error:
        raise HotlapError(f'--image "{path}": {error}') from None
    except UnidentifiedImageError:
        raise HotlapError(
            f'--image "{path}" is no image, or in another format: give a file in {", ".join(FORMATS)}'
        ) from None
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise HotlapError(f'--image "{path}" has over {Image.MAX_IMAGE_PIXELS:,} pixels: scale it down') from None
    except Exception as error:  # A decoder may raise anything.
        raise HotlapError(f'cannot read --image "{path}" ({describe(error)}): give a whole, readable file') from None


def as_shown(image: Any) -> Any:
    """As a viewer shows it: upright, in RGB, and on white where it is transparent.

    Pillow's own conversion clips 16 bits to 8, ignores an ink profile, and shows what transparency hides.
    """
    from PIL import Image, ImageCms, ImageOps

    if image.mode in ("I", "F"):
        raise HotlapError("its samples are signed or have 32 bits, so white is unknown: save it with 8 or 16 bits")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


class ImageTurn:
    """A user's turn of an image and a text, as the model's processor prepares it."""

    def __init__(self, processor: Any, image: Any, text: str) -> None:
        self.processor = processor
        self.image = image
        self.text = text
        self.batches: dict[int, Any] = {}  # by their size
        self.ids: list[int] = self._prepared(1)["input_ids"][0].tolist()
        self.length = len(self.ids)
        self.tokenizer = processor.tokenizer

    def inputs(self, model: Any, batch: int = 1) -> dict[str, Any]:
        """The arguments of `generate`."""
        return dict(self._prepared(batch).to(model.device, dtype=model.dtype))

    def followed_by(self, ids: Any, model: Any) -> dict[str, Any]:
        """With these tokens [batch, count] after the turn. Those that may stand for an image are replaced."""
        import torch

        special = set(self.tokenizer.added_tokens_decoder)
        plain = min(set(range(len(special) + 1)) - special)
        ids = ids.masked_fill(torch.isin(ids, ids.new_tensor(list(special))), plain)
        inputs = self.inputs(model, len(ids))
        shape = inputs["input_ids"].shape
        for name, value in inputs.items():
            if name.endswith(("_ids", "attention_mask")) and value.shape[:2] == shape:  # The turn ends in text.
                more = ids if name == "input_ids" else value[:, -1:].repeat_interleave(ids.shape[1], 1)
                inputs[name] = torch.cat([value, more], 1)
        return inputs

    def _prepared(self, batch: int) -> Any:
        if batch not in self.batches:
            try:
                self.batches[batch] = self._process(batch)
            except Exception as error:  # A processor may raise anything.
                raise HotlapError(
                    f"the model's processor refuses --image or the text with it ({describe(error)}): change them"
                ) from None
        return self.batches[batch]

    def _process(self, batch: int) -> Any:
        processor = self.processor
        if not processor.chat_template:
            text = f"{getattr(processor, 'image_token', '')}{self.text}"
            return processor(text=[text] * batch, images=[[self.image]] * batch, return_tensors="pt")
        parts = [{"type": "image", "image": self.image}, {"type": "text", "text": self.text}]
        chats = [[{"role": "user", "content": parts}]] * batch
        return processor.apply_chat_template(
            chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
