import pytest

from configs.loader import load_config
from headrace import SettingsError
from tpu_jobs.accelerators import libtpu_environment, parse_slice, peak_flops


def test_slices_by_name():
    found = [parse_slice(name) for name in ("v4-8", "V5E-8", "v5litepod-16", "v5p-128")]
    assert [(each.chips, each.hosts, each.topology) for each in found] == [
        (4, 1, "2x2x1"),
        (8, 1, "2x4"),
        (16, 4, "4x4"),
        (64, 16, "4x4x4"),
    ]
    for name, message in [("", "names no TPU slice"), ("h100", "names no TPU slice"), ("v5p-12", "comes in 8, 16")]:
        with pytest.raises(SettingsError, match=message):
            parse_slice(name)


def test_gpus_by_kind_and_count():
    found = [parse_slice(name) for name in ("H100-1", "a100_40gb-3", "h200-16")]
    assert [(each.name, each.hosts) for each in found] == [("h100-1", 1), ("a100_40gb-3", 1), ("h200-16", 2)]
    for name, message in [("h100-0", "1 to 8 cards"), ("h100-12", "whole hosts"), ("h99-1", "The kinds are: a100, ")]:
        with pytest.raises(SettingsError, match=message):
            parse_slice(name)


def test_the_peak_rate_of_each_kind_of_device():
    kinds = ("TPU v5 lite", "TPU v5", "TPU v6 lite", "NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3", "cpu")
    assert [*map(peak_flops, kinds)] == [197e12, 459e12, 918e12, 756e12, 989e12, None]
    assert [*map(peak_flops, ("NVIDIA L4", "NVIDIA L40S", "NVIDIA L40", "NVIDIA GH200"))] == [
        121e12,
        362e12,
        None,
        989e12,
    ]


def flags(*settings):
    return libtpu_environment(load_config(["tiny", *settings]))["LIBTPU_INIT_ARGS"].split()


def test_libtpu_gets_its_generation_s_flags_and_the_user_s_on_top(monkeypatch):
    monkeypatch.delenv("LIBTPU_INIT_ARGS", raising=False)
    limit, fusion = "--xla_tpu_scoped_vmem_limit_kib", "--xla_tpu_enable_async_collective_fusion"
    assert flags() == [] and f"{fusion}=false" in flags("accelerator_type=v5p-8")
    assert f"{fusion}=true" in flags("accelerator_type=v5e-8")
    assert {f"{fusion}=false", f"{limit}=98304"} < {*flags("accelerator_type=v6e-8")}
    for typed in (f"{limit}=1 --b=c,d", f"{limit}=1,--b=c,d", f"{limit}=1 \\\n  --b=c,d"):
        chosen = flags("accelerator_type=v6e-8", f"libtpu_flags={typed}")
        assert {f"{fusion}=false", f"{limit}=1", "--b=c,d"} < {*chosen} and f"{limit}=98304" not in chosen
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--a=1 --b=1")
    assert flags("accelerator_type=v6e-8", "libtpu_flags=none --b=2") == ["--a=1", "--b=2"]
