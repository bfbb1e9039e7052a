"""A team's own lm-eval tasks, on local JSON."""

import json

from tests.support import corpus

_KINDS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "{{choices}}",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "foresee": {
        "output_type": "loglikelihood",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "start",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "written",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}
NAMES = ",".join(_KINDS)


def starts(count):
    return [" ".join(text.split()[1:25]) for text in corpus.documents(count * 3, 7) if len(text.split()) > 3][:count]


def write_tasks(folder, prompts, written, **changes):
    folder.mkdir(exist_ok=True)
    records = (
        {"start": start, "choices": ["the", "of a", "zq xj"], "label": at % 2, "answer": " the", "written": text}
        for at, (start, text) in enumerate(zip(prompts, written))
    )
    (folder / "data.json").write_text("".join(json.dumps(record) + "\n" for record in records))
    for name, own in _KINDS.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.json"}}, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(
            json.dumps({"task": name, **data, "doc_to_text": "start"} | own | ({} if name == "read" else changes))
        )
    return folder
