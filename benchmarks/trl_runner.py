"""Trains LoRA adapters with TRL and PEFT on the CPU, and prints its steps as Headrace does. It takes JSON."""

import json
import sys
import tempfile

import datasets
import peft
import transformers
import trl


class StepLines(transformers.TrainerCallback):
    def __init__(self) -> None:
        self._tokens = 0

    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            tokens, self._tokens = int(logs["num_tokens"]) - self._tokens, int(logs["num_tokens"])
            print(f"completed step: {state.global_step - 1}, total_weights: {tokens}, loss: {logs['loss']}", flush=True)


def main(settings: dict) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = trl.SFTConfig(
            folder,
            use_cpu=True,
            bf16=settings["dtype"] == "bfloat16",
            model_init_kwargs={"dtype": settings["dtype"]},
            gradient_checkpointing=settings["remat_policy"] == "full",
            max_length=settings["max_target_length"],
            per_device_train_batch_size=settings["global_batch_size"],
            max_steps=settings["steps"],
            learning_rate=settings["learning_rate"],
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        adapters = peft.LoraConfig(r=settings["lora_rank"], lora_alpha=32, target_modules="all-linear")
        data = datasets.Dataset.from_json(settings["grain_train_files"], cache_dir=folder)
        trainer = trl.SFTTrainer(
            settings["load_parameters_path"], options, train_dataset=data, peft_config=adapters, callbacks=[StepLines()]
        )
        trainer.train()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
