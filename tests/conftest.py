import gc
import os
import pathlib
import signal
import sys
import uuid

import pytest

from tests.support.offline import stay_offline

stay_offline()
signal.signal(signal.SIGINT, signal.default_int_handler)  # commands must not inherit a shell ignoring it
# Test models are tiny and compile for longer than they run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of some hundred processes compiles our source again
gc.set_threshold(50_000)  # as in our own commands, for those that tests run in this process
if sys.platform == "linux":
    # On busy cores, the hosts of a job take their steps several times faster if no waking thread preempts another.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import jax  # noqa: E402

from tests.support import corpus  # noqa: E402
from tests.support.bucket import Emulator  # noqa: E402
from tests.support.clock import Clock  # noqa: E402
from tests.support.in_process import headrace_in_process  # noqa: E402
from tests.support.nights import Model  # noqa: E402
from tests.support.prefect_server import PrefectServer  # noqa: E402
from tests.support.s3 import S3Server  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)

# The C4 sample and its neighbours. Tests that need them skip where the folder is absent.
REAL_DATA = pathlib.Path(os.environ.get("HEADRACE_REAL_DATA") or pathlib.Path(__file__).parents[2] / "shared" / "data")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file stays in one process, for its fixtures' sake, and so do all tests that need the Prefect server.
    The long groups start first, so that the processes end together."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("server" if "server" in item.fixturenames else item.path.stem))
    training = {item.path for item in items if {"micro", "release"} & {*item.fixturenames}}
    items.sort(key=lambda item: ("server" not in item.fixturenames, item.path not in training))


@pytest.fixture(scope="session", autouse=True)
def private_homes(tmp_path_factory):
    """Nothing is read from, or left in, the user's own Prefect and Headrace folders."""
    home = tmp_path_factory.mktemp("home")
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ.update(XDG_CACHE_HOME=str(home / "cache"), PREFECT_HOME=str(home / "prefect"))


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("xla")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("set HEADRACE_REAL_DATA to a folder with the C4 sample")
    return REAL_DATA


@pytest.fixture
def cache_dir(tmp_path):
    return str(tmp_path / ".cache")


@pytest.fixture
def clock(tmp_path, monkeypatch):
    clock = Clock(tmp_path / "clock")
    for name, value in clock.environment.items():
        monkeypatch.setenv(name, value)
    return clock


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """A `dataset_path` that no test may change."""
    root = tmp_path_factory.mktemp("dataset")
    corpus.write_dataset(root / "corpus/1.0.0", {"train": corpus.documents(600), "validation": corpus.documents(40, 1)})
    return root


@pytest.fixture(scope="session")
def tokenizer_path(tmp_path_factory):
    """Trained by SentencePiece itself."""
    import sentencepiece

    prefix = tmp_path_factory.mktemp("tokenizer") / "reference"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus.documents(600)),
        model_prefix=str(prefix),
        vocab_size=512,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    return f"{prefix}.model"


@pytest.fixture(scope="session")
def micro(dataset, tokenizer_path, tmp_path_factory):
    """Settings for a model that takes milliseconds a step. Runs share one cache, so its step compiles once."""
    shape = {"base_emb_dim": 32, "base_num_query_heads": 4, "base_num_kv_heads": 2, "head_dim": 8, "base_mlp_dim": 64}
    paths = {"dataset_path": dataset, "tokenizer_path": tokenizer_path, "cache_dir": tmp_path_factory.mktemp("cache")}
    return (
        shape
        | paths
        | {"max_target_length": 64, "sample_prompt": "", "base_output_directory": tmp_path_factory.mktemp("runs")}
    )


@pytest.fixture(scope="session")
def _emulator(tmp_path_factory):
    emulator = Emulator(tmp_path_factory.mktemp("emulator"))
    os.environ.update(emulator.environment)
    import fsspec.config

    fsspec.config.conf.setdefault("gcs", {})["token"] = "anon"  # fsspec reads its variables only when first imported
    yield emulator
    emulator.stop()


@pytest.fixture
def emulator(_emulator):
    _emulator.requests.clear()
    _emulator.root = f"gs://bucket/{uuid.uuid4().hex[:8]}"
    yield _emulator
    _emulator.heal()


@pytest.fixture(scope="session")
def s3_servers(tmp_path_factory):
    """Each is started when it is first asked for."""
    servers = {}
    yield lambda kind: servers.get(kind) or servers.setdefault(kind, S3Server(kind, tmp_path_factory.mktemp(kind)))
    for server in servers.values():
        server.stop()


@pytest.fixture
def s3(s3_servers, monkeypatch, request):
    """MinIO, unless a test asks for moto."""
    with s3_servers(getattr(request, "param", "minio")).in_use(monkeypatch) as server:
        yield server


@pytest.fixture(scope="session")
def devices():
    """Four CPU devices in this process; the commands that tests start still have one."""
    return jax.devices()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = PrefectServer(tmp_path_factory.mktemp("prefect"))
    yield server
    server.stop()


@pytest.fixture
def model(tmp_path, tokenizer_path):
    """Its training is stood in for."""
    return Model(tmp_path, tokenizer_path)


@pytest.fixture
def train(micro, tmp_path):
    """`headrace train` in this process, by default as the run `tmp_path/run`."""
    own = {"base_output_directory": tmp_path, "run_name": "run", "steps": 12, "eval_split": "none"}

    def train(command="train", *flags, **changes):
        unnamed = {"run_name": ""} if command == "retrain" else {}
        return headrace_in_process(command, "tiny", *flags, **micro | own | unnamed | changes)

    return train
