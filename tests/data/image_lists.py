"""Small images on disk, and what an example says about them."""

import numpy as np
from PIL import Image


def write_images(folder, count=10, shape=(4, 6, 3)):
    """Random images [count, height, width, channels], and their list. An image's label is its number."""
    images = np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"my image {number}.png")
    (folder / "list").write_text("".join(f"{folder}/my image {number}.png {number}\n" for number in range(count)))
    return images, str(folder / "list")


def labels_of(examples):
    return [int(label) for example in examples for label in example.io[1].features.indices]


def pictures_of(examples, channels=3):
    """[images, height, width, channels]."""
    parts = [(example.io[0].dense(), len(example.io[1].indexes)) for example in examples]
    stacks = [rows.reshape(count, len(rows) // count, -1, channels) for rows, count in parts]
    return np.concatenate(stacks).transpose(0, 2, 1, 3)
