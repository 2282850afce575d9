"""Labels images with a file of `lockstep export --end-to-end`. It needs onnxruntime and Pillow, and no torch.

python examples/serve_onnx.py model.onnx photo.jpg other.png

A model of many bands also needs tifffile.
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


class Model:
    def __init__(self, file: str) -> None:
        self._session = onnxruntime.InferenceSession(file)
        metadata = self._session.get_modelmeta().custom_metadata_map
        self._facts = {key: json.loads(value) for key, value in metadata.items()}

    def read(self, path: str) -> Image.Image | np.ndarray:
        if "bands" not in self._facts:
            return Image.open(path)
        import tifffile

        values = np.load(path) if path.endswith(".npy") else tifffile.imread(path)
        has_bands_first = values.shape[-1] != self._facts["bands"]["count"] == len(values)
        return np.moveaxis(values, 0, -1) if has_bands_first else values

    def __call__(self, image: Image.Image | np.ndarray) -> dict[str, float]:
        """The most probable class, the labels that reach their thresholds, or every number."""
        if isinstance(image, np.ndarray):  # all bands, last, and in their own units
            pixels = image.astype(np.float32)
        else:
            upright = ImageOps.exif_transpose(image).convert("RGBA")
            pixels = np.asarray(Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB"))
        answers = self._session.run(None, {"image": pixels})[0][0]
        if self._facts["task"] == "classification":
            chosen = [answers.argmax()]
        else:
            chosen = np.flatnonzero(answers >= self._facts.get("thresholds", -np.inf))
        return {self._facts["labels"][index]: float(answers[index]) for index in chosen}


if __name__ == "__main__":
    model = Model(sys.argv[1])
    for path in sys.argv[2:]:
        print(json.dumps({"path": path, "answer": model(model.read(path))}))
