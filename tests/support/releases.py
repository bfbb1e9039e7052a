import json
import pathlib

# With a rate, the optimizer that every run had up to 0.2.0.
WITH_ADAMW = {
    "opt_type": "adamw",
    "lr_schedule_type": "cosine",
    "adam_b1": 0.9,
    "adam_weight_decay": 0.1,
    "init_scale": 1,
}


def as_0_2_0_stored_it(run_dir):
    """Takes out of a run's record what that release did not know."""
    record = json.loads((path := pathlib.Path(run_dir, "run.json")).read_text())
    del record["defaults"], record["settings"]["init_scale"]
    path.write_text(json.dumps(record))
