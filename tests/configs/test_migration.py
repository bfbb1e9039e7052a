from configs.loader import load_config
from configs.migration import migrate

BASE = """
run_name: ""
model_name: "default"
hardware: 'tpu'
dataset_type: tfds
dataset_name: 'c4/en:3.0.1'
eval_dataset_name: 'c4/en:3.0.1'
grain_file_type: 'arrayrecord'
grain_train_files: ''
train_data_columns: ['text']
per_device_batch_size: 12.0
learning_rate: 3.e-5
steps: 150_001
eval_interval: -1
max_num_checkpoints_to_keep: None
use_truncation: true
logical_axis_rules: [['embed', ['fsdp']]]
"""


def test_a_maxtext_config_becomes_one_that_loads(tmp_path):
    (tmp_path / "base.yml").write_text(BASE)
    (tmp_path / "tpu").mkdir()
    own = (
        "base_config: base.yml\ndataset_path: gs://b/tfds\nsteps: 10\nmodel_name: llama3-8b\nremat_policy: "
        "save_qkv_proj\n"
    )
    (tmp_path / "tpu/own.yml").write_text(own)
    migrated = migrate(str(tmp_path / "tpu/own.yml"))
    assert set(migrated.not_carried) == {
        "grain_file_type",
        "hardware",
        "logical_axis_rules",
        "model_name",
        "remat_policy",
    }
    (tmp_path / "new.yaml").write_text(text := migrated.to_yaml())
    assert all(key in text for key in migrated.not_carried) and "Remove it to train on the whole" in text
    settings = load_config([str(tmp_path / "new.yaml")]).flat()
    expected = {
        "dataset_type": "grain",
        "grain_file_type": "tfrecord",
        "dataset_path": "gs://b/tfds",
        "dataset_name": "c4/en:3.0.1",
    }
    expected |= {
        "steps": 10,
        "learning_rate": 3e-5,
        "opt_type": "adamw",
        "lr_schedule_type": "cosine",
        "per_device_batch_size": 12,
        "eval_interval": None,
        "use_truncation": True,
    }
    assert {key: settings[key] for key in expected} == expected


def test_a_missing_base_and_a_foreign_reader_are_listed(tmp_path):
    (tmp_path / "own.yml").write_text("base_config: base.yml\ndataset_type: hf\nhf_path: allenai/c4\n")
    assert set(migrate(str(tmp_path / "own.yml")).not_carried) == {"base_config", "dataset_type", "hf_path"}


def test_steps_of_minus_one_nested_dpo_and_a_base_far_above_keep_their_meaning(tmp_path):
    (tmp_path / "base.yml").write_text("steps: -1\nlearning_rate_schedule_steps: 500\n")
    (folder := tmp_path / "post_train/tpu/v5p/small").mkdir(parents=True)
    (folder / "own.yml").write_text("base_config: base.yml\ndpo: {dpo_beta: 0.5, dpo_label_smoothing: 0.1}\n")
    migrated = migrate(str(folder / "own.yml"))
    assert migrated.settings["training"] == {"steps": 500, "learning_rate_schedule_steps": 500, "dpo_beta": 0.5}
    assert [*migrated.not_carried] == ["dpo_label_smoothing"]
