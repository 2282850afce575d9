"""Shards as the webdataset package writes them."""

import random

import webdataset


def write_shards(pattern, samples, count):
    """`count` samples a shard."""
    pattern.parent.mkdir(parents=True, exist_ok=True)
    with webdataset.ShardWriter(str(pattern), maxcount=count, verbose=0) as writer:
        for sample in samples:
            writer.write(sample)


def samples_of(folder, shuffled=False):
    """Of class folders."""
    classes = sorted(path.name for path in folder.iterdir())
    files = sorted(folder.glob("*/*"), key=lambda file: (file.parent.name, int(file.stem)))
    if shuffled:
        random.Random(0).shuffle(files)
    return [
        {"__key__": file.stem, file.suffix[1:]: file.read_bytes(), "cls": classes.index(file.parent.name)}
        for file in files
    ]
