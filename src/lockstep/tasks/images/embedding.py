"""Writes the features of `lockstep embed`."""

from pathlib import Path

import numpy as np

from lockstep.config.commands import EmbedSettings
from lockstep.console import log
from lockstep.delivery import output_file, write_output, writing_output


def _write_parquet(file: Path, paths: list[str], features: np.ndarray) -> None:
    import pyarrow
    from pyarrow import parquet

    texts = [path.encode("utf-8", "backslashreplace").decode() for path in paths]
    vectors = pyarrow.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
    parquet.write_table(pyarrow.table({"path": texts, "features": vectors}), file)


def write_features(settings: EmbedSettings, paths: list[str], features: np.ndarray) -> None:
    output = Path(str(settings.output))
    with output_file(output) as partial, writing_output(output):
        if settings.paths_file:
            with open(partial, "wb") as file:
                np.save(file, features)
            lines = (path.replace("\n", "\\n").replace("\r", "\\r") + "\n" for path in paths)
            write_output(Path(settings.paths_file), "".join(lines))
        else:
            _write_parquet(partial, paths, features)
    also = f", and their paths to {settings.paths_file}" if settings.paths_file else ""
    log.info(f"Wrote {features.shape[1]:,} features for each of {len(paths):,} images to {output}{also}.")
