import pytest

from configs.loader import PRESETS, load_config
from configs.run_config import GROUP_OF, GROUPS
from headrace import SettingsError

CLEAN = "run_name: 010\nsteps: 1000\nlearning_rate: 0.0003\npacking: false\ntrain_data_columns: [body]\n"


def from_file(tmp_path, content, *overrides):
    (tmp_path / "run.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config([str(tmp_path / "run.yaml"), *overrides])


def test_every_leaf_is_unique_described_and_no_group_s_name():
    fields = [(name, field) for group in GROUPS.values() for name, field in group.model_fields.items()]
    assert len(fields) == len(GROUP_OF) and not set(GROUPS) & set(GROUP_OF)
    assert [name for name, field in fields if not field.description] == []


@pytest.mark.parametrize("preset", PRESETS)
def test_printed_settings_load_back(preset, tmp_path):
    config = load_config(
        [preset, "run_name=no", "eval_split=none", "grain_train_files=a*,0.3;b*,0.7", "max_num_checkpoints_to_keep=-1"]
    )
    assert from_file(tmp_path, config.to_yaml()) == config == load_config([], config)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "  \r\n"),
        CLEAN.encode("utf-16"),
        "---\n# note\nrun_name: ' 010 '\nsteps: 1_000\nlearning_rate: 3e-4\npacking: No\ntrain_data_columns: body\n",
        "output: {run_name: '010'}\ntraining:\n  steps: 1e3\n  learning_rate: 3.e-4\npipeline.packing: "
        "'False'\nmodel:\ntrain_data_columns:\n  - body",
    ],
)
def test_a_file_as_people_save_it_equals_a_clean_one(tmp_path, content):
    clean = from_file(tmp_path, CLEAN)
    assert (clean.output.run_name, clean.training.steps, clean.pipeline.packing) == ("010", 1000, False)
    assert from_file(tmp_path, content) == clean


@pytest.mark.parametrize(
    "columns", ["['chosen','rejected']", '["chosen", "rejected"]', "chosen, rejected", "[chosen,rejected]"]
)
def test_maxtext_s_spellings_on_the_command_line(columns):
    config = load_config(
        [
            f"train_data_columns={columns}",
            "use_dpo=True",
            "per_device_batch_size=12.0",
            "eval_interval=-1",
            "dataset_name='c4/en:3.0.1'",
        ]
    )
    assert (config.data.train_data_columns, config.data.dataset_name, config.training.eval_interval) == (
        ("chosen", "rejected"),
        "c4/en:3.0.1",
        None,
    )


def test_an_override_clears_its_rival_from_earlier_layers_only(tmp_path):
    def chosen(*arguments):
        training = load_config(arguments).training
        return training.steps, training.epochs, training.global_batch_size, training.per_device_batch_size

    assert chosen() == (None, 1, None, None)
    assert chosen("tiny") == (100, None, 8, None)
    assert chosen("tiny", "num_epoch=2", "per_device_batch_size=1") == (None, 2, None, 1)
    assert chosen("tiny", "num_epoch=2", "steps=5") == (5, 2, 8, None)
    assert load_config(["tiny", "tokenizer_path=google-t5/t5-large"]).tokenizer.vocab_size is None
    assert from_file(tmp_path, "preset: tiny\nnum_epoch: 3", "steps=7").training.num_epoch is None


def test_paths_become_absolute_but_hub_names_do_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(["dataset_path= data/ ", "tokenizer_path=google-t5/t5-large", "grain_eval_files=gs://b//x*"])
    assert (config.data.dataset_path, config.cache_dir) == (f"{tmp_path}/data", f"{tmp_path}/runs/.cache")
    assert (config.tokenizer.tokenizer_path, config.data.grain_eval_files) == ("google-t5/t5-large", "gs://b/x*")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tiny", "lerning_rate=1"], "Did you mean learning_rate"),
        (["tinny"], "neither a file nor a preset"),
        (["tiny", "steps", "5"], "Expected key=value"),
        (["steps=many"], "steps=many: it should be a valid integer"),
        (["steps=0"], "greater than or equal to 1"),
        (["learning_rate=nan"], "finite"),
        (["validation=some"], "'full' or 'quick'"),
        (["run_name=../other"], "names a folder"),
        (["global_batch_size=8", "per_device_batch_size=1"], "give one"),
        (["base_num_kv_heads=3"], "does not divide"),
        (["use_dpo=true", "train_data_columns=chosen"], r"\[chosen, rejected\]"),
        (["dataset_path=az://bucket"], "only local paths, gs:// and s3://"),
    ],
)
def test_wrong_settings_name_the_cause(arguments, message):
    with pytest.raises(SettingsError, match=message):
        load_config(arguments)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps: 1\nsteps: 2", "line 2: steps is set twice"),
        ("steps: 1\ntraining: {steps: 2}", "set twice"),
        ("data: {steps: 2}", "belongs under training"),
        ("training:\n\tsteps: 1", "line 2.*tab"),
        ("steps:\xa05\nrun_name: a", "no-break space"),
        ("steps=5", "key: value"),
        ("run_name: café".encode("cp1252"), "not UTF-8"),
        ("base_config: base.yml\nsteps: 5", "headrace migrate"),
        ("#" * (2 << 20), "over the limit"),
    ],
    ids=range(9),
)
def test_wrong_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(SettingsError, match=message):
        from_file(tmp_path, content)
