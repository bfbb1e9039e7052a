import numpy as np


def pieces(batches):
    """The (inputs, targets) of each segment, after checking what the other four arrays say about it."""
    found = []
    for batch in batches:
        assert np.array_equal(batch["inputs_segmentation"], batch["targets_segmentation"])
        assert np.array_equal(batch["inputs_position"], batch["targets_position"])
        for row, segments in enumerate(batch["inputs_segmentation"]):
            for segment in range(1, segments.max() + 1):
                inside = segments == segment
                assert batch["inputs_position"][row, inside].tolist() == list(range(inside.sum()))
                found.append(
                    (tuple(batch["inputs"][row, inside].tolist()), tuple(batch["targets"][row, inside].tolist()))
                )
    return found


def joined(parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def as_bytes(batches):
    return [{name: (array.shape, array.tobytes()) for name, array in batch.items()} for batch in batches]
