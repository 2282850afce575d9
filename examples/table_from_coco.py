"""Makes a table of each image's categories from a file in COCO's format, for `--data`.

python examples/table_from_coco.py instances.json labels.jsonl

If an image may have several, train with --task multilabel.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

source, output = sys.argv[1:]
coco = json.loads(Path(source).read_bytes())
names = {category["id"]: category["name"] for category in coco["categories"]}
labels = defaultdict(set)
for annotation in coco["annotations"]:
    labels[annotation["image_id"]].add(names[annotation["category_id"]])
with open(output, "x") as file:
    for image in coco["images"]:
        print(json.dumps({"image": image["file_name"], "labels": sorted(labels[image["id"]])}), file=file)
