"""Prints the most likely labels of an image. Needs the extra `models`.

python samples/classify_image.py cat.jpg
python samples/classify_image.py cat.jpg --model google/vit-base-patch16-224 --top 3
"""

import argparse
import sys
from collections.abc import Sequence

import torch
import transformers
from PIL import Image, ImageOps, UnidentifiedImageError

import tilewright as tw

MODEL = "microsoft/resnet-50"


def read_image(path: str) -> Image.Image:
    """Returns the image upright and in RGB, however the camera or the editor stored it."""
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # `convert` would clip these levels at 255
                upright = upright.convert("I").point(lambda level: level / 257)
            return upright.convert("RGB")
    except UnidentifiedImageError:
        sys.exit(f"cannot read {path}: it is not an image in a known format, such as JPEG or PNG")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        sys.exit(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", help="a file in any format that Pillow reads")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--top", type=int, default=5, help="how many labels to print")
    flags = parser.parse_args(argv)
    if flags.top < 1:
        parser.error(f"--top must be at least 1, got {flags.top}")
    image = read_image(flags.image)
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForImageClassification.from_pretrained(
            flags.model, dtype=torch.float32
        )
        processor = transformers.AutoImageProcessor.from_pretrained(flags.model, backend="pil")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model {flags.model}: {str(error).splitlines()[0]}")
    pixels = processor(image, return_tensors="pt")["pixel_values"]
    program = tw.compile(model, (pixels,))
    chances = program(pixels).logits[0].softmax(-1)
    for label in chances.argsort(descending=True)[: flags.top].tolist():
        print(f"{chances[label]:6.1%}  {model.config.id2label[label]}")


if __name__ == "__main__":
    main()
