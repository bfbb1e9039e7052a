import math

import jax
import numpy as np
import optax
import pytest

import headrace
from configs.groups import TrainingOptions
from headrace.pipeline.batches import Step
from headrace.pipeline.pair_rows import PairRows
from headrace.pipeline.text_rows import TextRows
from tests.support import corpus
from tests.support.batches import pieces
from tests.support.model import SHAPE
from tpu_jobs.model.decoder import Decoder
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.model import Model
from tpu_jobs.objectives.losses import NextTokenLoss, PreferenceLoss
from tpu_jobs.progress import Limits
from tpu_jobs.training.device_batches import BatchPlacer, batch_digest, read_metadata
from tpu_jobs.training.step import StepFunctions, step_controls

ROWS, LENGTH, RATE = 6, 128, 1e-2
OPTIONS = TrainingOptions(gradient_clipping_threshold=0.5)
NEXT_TOKEN, PREFERENCE = NextTokenLoss(OPTIONS), PreferenceLoss(OPTIONS)


@pytest.fixture(scope="module")
def batches(tmp_path_factory, tokenizer_path):
    """The last one is part empty, so that accumulation steps differ in weight."""
    path = corpus.write_shard(tmp_path_factory.mktemp("step") / "a", corpus.documents(42, mean_words=14))
    builder = headrace.PipelineBuilder(headrace.discover(headrace.DataOptions(grain_train_files=path)))
    steps = list(
        builder.with_tokenization(headrace.load_tokenizer(tokenizer_path))
        .with_shift()
        .with_batching(ROWS, LENGTH)
        .build_steps()
    )
    assert len(steps) > 2 and steps[-1].tally.rows < ROWS
    return steps


def train(batches, devices, axes=(1, 1, 1), parts=1, pairs=False, options=OPTIONS, shape=SHAPE, **how):
    mesh = create_mesh(axes, devices[: math.prod(axes)])
    rows, loss = (PairRows, PREFERENCE) if pairs else (TextRows, NEXT_TOKEN)
    steps = StepFunctions(Model(shape, mesh, **how), options, loss)
    placer = BatchPlacer(mesh, ROWS, parts, LENGTH, rows, 1)
    step = steps.lower_training(*placer.abstract()).compile()
    base = Model(shape.without_adapters, mesh).initial_weights(0) if shape.lora_rank else {}
    base = {name: each.astype(steps.model.stored_dtype(name)) for name, each in base.items()}
    state, seen = steps.initial_state(base | steps.model.initial_weights(0)), []
    for batch in batches:
        state, outputs = step(state, *placer.put(batch), step_controls(RATE, options.weight_decay))
        assert read_metadata(outputs.metadata)[:3] == (batch.tally, batch_digest(batch.batch, rows), False)
        seen.append((float(outputs.sums["loss"] / max(outputs.terms, 1)), float(outputs.gradient_norm)))
    return np.array(seen), jax.device_get(state)


@pytest.fixture(scope="module")
def baseline(batches, devices):
    return train(batches, devices)


@pytest.fixture(scope="module")
def small(devices):
    return Model(SHAPE, create_mesh((1, 1, 1), devices[:1]))


@pytest.mark.parametrize(
    "variant",
    [
        {"axes": (2, 2, 1), "remat_policy": "minimal"},
        {"axes": (1, 2, 2), "parts": 3, "remat_policy": "full"},
        {"axes": (1, 1, 4)},
        {"axes": (1, 4, 1), "parts": 2, "gathers_once": True, "kernel": "splash"},
        {"axes": (4, 1, 1), "gathers_once": True, "remat_policy": "minimal"},
        {"axes": (1, 2, 2), "kernel": "splash"},  # the splash kernel, interpreted
    ],
    ids=str,
)
def test_losses_agree_across_meshes_accumulation_remat_and_kernels(batches, devices, baseline, variant):
    np.testing.assert_allclose(train(batches, devices, **variant)[0], baseline[0], rtol=2e-4)


@pytest.mark.parametrize("axes", [(1, 2, 1), (1, 1, 2)], ids=str)
def test_sliced_logits_and_looped_layers_agree_too(batches, devices, baseline, monkeypatch, axes):
    monkeypatch.setattr("tpu_jobs.objectives.losses.LOGITS_AT_ONCE", 100_000)
    monkeypatch.setattr("tpu_jobs.model.decoder._MOST_UNROLLED_LAYERS", 0)
    np.testing.assert_allclose(train(batches, devices, axes)[0], baseline[0], rtol=2e-4)


@pytest.mark.parametrize("plan", [{"axes": (1, 2, 1)}, {"axes": (1, 2, 1), "parts": 3, "gathers_once": True}], ids=str)
def test_bfloat16_computes_nearly_the_same_with_float32_state(batches, devices, baseline, plan):
    seen, state = train(batches, devices, dtype="bfloat16", **plan)
    np.testing.assert_allclose(seen[:, 0], baseline[0][:, 0], rtol=5e-3)
    np.testing.assert_allclose(seen[:, 1], baseline[0][:, 1], rtol=3e-2)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32", "int32"}


def test_the_update_is_optax_s_clipped_adamw_on_plain_autodiff(batches, baseline, small, monkeypatch):
    monkeypatch.setattr("tpu_jobs.model.matmul._cpu_matmul", jax.numpy.matmul)
    weights = small.initial_weights(0)
    adamw = optax.adamw(RATE, b2=0.95, weight_decay=0.1, mask={name: not name.endswith("_norm") for name in weights})
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), adamw)

    @jax.jit
    def update(weights, state, batch):
        gradients = jax.grad(lambda w: NEXT_TOKEN.sums(Decoder(small, w), {}, batch)["loss"] / NEXT_TOKEN.count(batch))(
            weights
        )
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for batch in batches:
        weights, state = update(weights, state, batch.batch)
    # Logits that start with a deviation of 0.5 add half its square to the loss.
    assert baseline[0][0, 0] == pytest.approx(math.log(512) + 0.5**2 / 2, abs=0.1) and baseline[0][:, 1].max() > 0.5
    for name, weight in weights.items():
        np.testing.assert_allclose(baseline[1]["weights"][name], weight, atol=3e-4)


def test_packed_loss_equals_the_documents_run_alone(batches, baseline, small):
    model = Decoder(small, baseline[1]["weights"])
    batch, documents = batches[0].batch, pieces([batches[0].batch])
    assert len(documents) > 2 * ROWS
    alone = np.array([inputs + (7,) * (LENGTH - len(inputs)) for inputs, _ in documents])  # what follows cannot matter
    hidden, _ = model(alone, np.indices(alone.shape)[1], model.attention_within(np.ones_like(alone)))
    log_p = np.asarray(jax.nn.log_softmax(model.logits(hidden)))
    expected = -sum(log_p[row, range(len(targets)), targets].sum() for row, (_, targets) in enumerate(documents))
    assert float(NEXT_TOKEN.sums(model, {}, batch)["loss"]) == pytest.approx(expected, rel=1e-5)


def test_an_empty_batch_changes_nothing(batches, devices, baseline):
    empty = Step(jax.tree.map(np.zeros_like, batches[0].batch), batches[0].tallies * 0, {})
    jax.tree.map(np.testing.assert_array_equal, train([*batches, empty], devices)[1], baseline[1])


def test_dpo_starts_at_ln_2_follows_its_formula_and_keeps_the_reference(tmp_path, devices, small, monkeypatch):
    monkeypatch.setattr("tpu_jobs.objectives.losses.LOGITS_AT_ONCE", 200_000)
    records = [{"p": [3, at], "c": [10, 11, 12], "r": [20]} for at in range(ROWS - 1)]
    options = headrace.DataOptions(
        grain_train_files=corpus.write_shard(tmp_path / "a", records),
        train_data_columns=list("pcr"),
        use_dpo=True,
        tokenize_train_data=False,
    )
    (batch,) = (
        headrace.PipelineBuilder(headrace.discover(options), use_dpo=True).with_batching(ROWS, LENGTH).build_steps()
    )
    seen, state = train([batch] * 3, devices, axes=(1, 2, 1), pairs=True, gathers_once=True)
    assert seen[0, 0] == pytest.approx(math.log(2)) and seen[2, 0] < seen[1, 0] < seen[0, 0]
    jax.tree.map(np.testing.assert_array_equal, state["reference"], jax.device_get(small.initial_weights(0)))

    def log_p(model, side):
        tokens = np.array([record["p"] + record[side] for record in records])
        hidden, _ = model(tokens, np.indices(tokens.shape)[1], model.attention_within(np.ones_like(tokens)))
        return np.take_along_axis(
            np.asarray(jax.nn.log_softmax(model.logits(hidden)))[:, 1:-1], tokens[:, 2:, None], 2
        ).sum((1, 2))

    policy, reference = (Decoder(small, state[name]) for name in ("weights", "reference"))
    margins = log_p(policy, "c") - log_p(reference, "c") - log_p(policy, "r") + log_p(reference, "r")
    assert float(PREFERENCE.sums(policy, state, batch.batch)["loss"]) == pytest.approx(
        np.log1p(np.exp(-0.1 * margins)).sum(), rel=1e-4
    )


def test_another_optimizer_needs_only_its_transformation(batches, devices, monkeypatch):
    monkeypatch.setattr(
        "tpu_jobs.training.step.optimizer_for", lambda options, model, rate, decay: optax.adafactor(rate, 8)
    )
    alone, sharded = (train(batches, devices, axes) for axes in ((1, 1, 1), (1, 2, 2)))
    np.testing.assert_allclose(sharded[0], alone[0], rtol=2e-4)
    state = alone[1]["optimizer"]
    assert state["count"] == len(batches) and state["v_row"]["embedding"].ndim == 1


@pytest.mark.drill
def test_muon_gives_the_same_losses_with_its_layers_spread_over_a_mesh(batches, devices, baseline):
    """Three layers on four devices, and with the output layer tied."""
    shape = SHAPE.replace(base_num_decoder_layers=3, logits_via_embedding=True)
    muon = {"options": OPTIONS.model_copy(update={"opt_type": "muon"}), "shape": shape}
    alone, sharded = (train(batches, devices, axes, **muon) for axes in ((1, 1, 1), (1, 2, 2)))
    np.testing.assert_allclose(sharded[0], alone[0], rtol=2e-4)
    np.testing.assert_allclose(sharded[1]["weights"]["down"], alone[1]["weights"]["down"], atol=1e-4)


ADAPTED = SHAPE.replace(lora_rank=4, lora_alpha=8.0)


@pytest.fixture(scope="module")
def adapted(batches, devices):
    return train(batches, devices, shape=ADAPTED)


def test_adapters_start_as_their_base_and_only_they_change_or_have_optimizer_state(adapted, baseline, small):
    (seen, state), base = adapted, small.initial_weights(0)
    assert seen[0, 0] == pytest.approx(baseline[0][0, 0], rel=1e-6) and seen[-1, 0] < seen[0, 0]
    assert all((state["weights"][name] == each).all() for name, each in base.items())
    assert state["optimizer"]["mu"].keys() == state["weights"].keys() - base.keys()
    assert sum(bool(each.any()) for name, each in state["weights"].items() if name.endswith("lora_b")) == 7


@pytest.mark.drill
@pytest.mark.parametrize(
    "variant",
    [
        {"axes": (2, 2, 1), "remat_policy": "minimal"},
        {"axes": (1, 2, 2), "parts": 3, "remat_policy": "full"},
        {"axes": (1, 4, 1), "parts": 2, "gathers_once": True},
        {"axes": (1, 2, 1), "dtype": "bfloat16"},
    ],
    ids=str,
)
def test_adapters_train_alike_on_any_mesh_and_their_base_is_kept_in_the_model_s_precision(
    batches, devices, adapted, variant, monkeypatch
):
    monkeypatch.setattr("tpu_jobs.objectives.losses.LOGITS_AT_ONCE", 100_000)
    monkeypatch.setattr("tpu_jobs.model.decoder._MOST_UNROLLED_LAYERS", 0)
    seen, state = train(batches, devices, shape=ADAPTED, **variant)
    np.testing.assert_allclose(seen, adapted[0], rtol=3e-2 if "dtype" in variant else 2e-4)
    assert state["weights"]["gate"].dtype == variant.get("dtype", "float32")
    assert state["weights"]["gate_lora_a"].dtype == "float32"


def test_optimizer_state_lies_where_its_weight_does(devices):
    small = Model(SHAPE, create_mesh((1, 2, 2), devices))
    state = StepFunctions(small, OPTIONS, PREFERENCE).abstract_state()
    assert state["optimizer"]["mu"] == state["optimizer"]["nu"] == state["reference"] == state["weights"]
    assert not state["weights"]["query"].sharding.is_fully_replicated


def test_a_step_beyond_its_limits_changes_nothing_and_the_guard_is_no_branch(batches, small):
    steps = StepFunctions(small, OPTIONS, NEXT_TOKEN)
    placer = BatchPlacer(small.mesh, ROWS, 1, LENGTH, TextRows, 1)
    step = steps.lower_training(*placer.abstract()).compile()
    assert " conditional(" not in step.as_text()

    def changes_state(limits, poison=0.0):
        weights = small.initial_weights(0)
        state = steps.initial_state(weights | {"final_norm": weights["final_norm"] + poison})
        before = jax.tree.map(np.array, state)
        after, outputs = step(state, *placer.put(batches[0]), step_controls(RATE, 0.1, limits))
        same = jax.tree.map(lambda a, b: np.array_equal(a, b, equal_nan=True), before, jax.device_get(after))
        assert bool(outputs.accepted) != all(jax.tree.leaves(same))
        return bool(outputs.accepted)

    assert changes_state(Limits(6, 1, 10, 1)) and not changes_state(Limits(), math.nan)
    assert not changes_state(Limits(5, 1, 10, 1)) and not changes_state(Limits(6, 1, 0.01, 1))
    assert changes_state(Limits(5, 1, 10, 4 * ROWS * LENGTH))  # a quarter of the usual tokens has twice the room
