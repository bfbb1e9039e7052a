"""What `--dry-run` foretells from one short run, beside what a longer one then takes."""

from collections.abc import Iterator

from benchmarks.data import Corpus
from benchmarks.measuring import Figure, run_headrace
from benchmarks.real_corpora import source_pages, write_splits

_CASES = {
    "the same model": [],
    "a wider and deeper one": ["base_emb_dim=192", "base_num_query_heads=6", "base_num_decoder_layers=3"],
}


def run(corpus: Corpus) -> Iterator[Figure]:
    pages = source_pages()
    write_splits(data := corpus.empty_folder("forecast"), pages[50:900], pages[:50])
    for name, shape in _CASES.items():
        shared = ["tiny", f"dataset_path={data}", f"base_output_directory={corpus.empty_folder('forecast-runs')}"]
        run_headrace("train", *shared, "steps=30", "run_name=earlier")
        told = run_headrace("train", *shared, *shape, "num_epoch=1", "--dry-run")
        real = run_headrace("train", *shared, *shape, "num_epoch=1")
        assert told["speed_from"] == "earlier"
        for label, foretold, taken, most in (
            ("steps", told["steps"], real["steps"], 5),
            ("tokens", told["tokens"], real["stages"]["train"]["tokens"], 5),
            ("seconds", 3600 * told["hours"], real["stages"]["train"]["seconds"], 25),
        ):
            error, detail = 100 * abs(foretold / taken - 1), f"{foretold:,.0f} against {taken:,.0f}"
            yield Figure(f"Percent off in {label}, {name}", error, at_most=most, detail=detail)
