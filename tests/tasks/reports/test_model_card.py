import re

from tasks.reports.model_card import model_card
from tests.support.nights import texts
from tpu_jobs.huggingface.sources import open_run


def test_it_has_the_whole_line_after_pruning_and_no_path(model, tmp_path):
    model.deliver("a")
    base = model.command("train", "tiny", run_name="base", base_output_directory=tmp_path / "a secret").ok()["run_dir"]
    model.write("more text/1.jsonl", texts("more"))
    model.settings["grain_train_files"] = f"{model.root}/data/*.jsonl,1;{model.root}/more text,2"
    nights = [model.night(name, keep_runs=2, load_parameters_path=f"{base}/checkpoints/10") for name in "bcde"]
    assert len(model.runs()) == 2
    card = model_card(open_run(nights[-1]["run_dir"]))
    assert re.findall(r"^\| `([\w-]+)` \| next token", card, re.MULTILINE) == ["base", *(x["run_name"] for x in nights)]
    assert "new weights" in card and "data, more text" in card
    assert not any(part in card for part in ("secret", *tmp_path.parts[1:]))
