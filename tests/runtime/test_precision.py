"""torch and OpenVINO select bf16 on the same processors."""

from types import SimpleNamespace

import pytest

from reidmix.runtime import engines
from reidmix.runtime.device import select_hardware


@pytest.fixture
def cpu_info_path(tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "CPU_INFO_PATH", path := tmp_path / "cpuinfo")
    engines.has_fast_cpu_bf16.cache_clear()
    yield path
    engines.has_fast_cpu_bf16.cache_clear()


@pytest.mark.parametrize(
    ("vendor", "flags", "expected"),
    [
        ("AuthenticAMD", "avx2 avx512_bf16", True),
        ("AuthenticAMD", "avx2", False),
        ("GenuineIntel", "avx2 avx512_bf16 amx_bf16", True),
        ("GenuineIntel", "avx2 avx512_bf16", False),
    ],
)
def test_torch_and_openvino_select_bf16_by_cpu_flags(cpu_info_path, vendor, flags, expected):
    cpu_info_path.write_text(f"vendor_id\t: {vendor}\nflags\t\t: {flags}\n")
    assert engines.is_bf16("auto") == expected
    assert (select_hardware("cpu").precision == "bf16") == expected


@pytest.mark.parametrize(
    ("name", "capabilities", "expected"),
    [("AMD Ryzen", ["FP32", "BF16"], True), ("AMD Ryzen", ["FP32"], False), ("Intel Xeon", ["FP32", "BF16"], False)],
)
def test_missing_cpuinfo_falls_back_to_openvino_properties(cpu_info_path, monkeypatch, name, capabilities, expected):
    properties = {"FULL_DEVICE_NAME": name, "OPTIMIZATION_CAPABILITIES": capabilities}
    core = SimpleNamespace(get_property=lambda _, key: properties[key])
    monkeypatch.setattr(engines, "get_openvino_core", lambda: core)
    assert engines.has_fast_cpu_bf16() == expected
