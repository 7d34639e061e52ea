"""GraphEngine's keys, `acl.json` and MindSpore's dump JSON."""

import json
from pathlib import Path

import pytest


@pytest.fixture
def read(config):
    def changed(content):
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        Path("given").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        return config.changed("--config", "given")

    return changed


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("enableDump=1 dumpStep=0|5-8 dumpMode=Input", {"dump": "on", "dump_step": "0|5-8", "dump_mode": "input"}),
        ("enableDump=1 dumpStep= dumpPath=", {"dump": "on"}),
        ("enableDump=", {"dump": "off"}),
        ("enableDump=0 dumpStep=1", {"dump": "off", "dump_step": "1"}),
        ("dumpDebugMode=atomic_overflow enableDumpDebug=1", {"op_debug": "atomic_overflow"}),
        ("enableDumpDebug=1", {"op_debug": "all"}),
        ("enableDumpDebug=0 dumpDebugMode=all", {"op_debug": "off"}),
        ("dumpDebugMode=all deviceId=0 dumpData=tensor jobId=1 enableTailingOptimization=1", {}),
    ],
)
def test_graphengine_options(read, options, expected):
    assert read("\n".join(f"ge.exec.{option}" for option in options.split())) == expected


@pytest.mark.parametrize(
    ("dump", "expected"),
    [
        (
            {
                "dump_list": [
                    {"model_name": "A", "layer": ["x"]},
                    {"model_name": "B"},
                    {"model_name": "A", "layer": ["y"]},
                ]
            },
            {"dump": "on", "dump_layers": "A/y; B/"},
        ),
        ({"dump_list": [{}], "dump_step": "2", "future": []}, {"dump": "on", "dump_layers": "*/", "dump_step": "2"}),
        ({"dump_list": [], "dump_op_switch": "on"}, {"dump": "on", "dump_layers": "none", "dump_outside_ops": "on"}),
        ({"dump_list": [], "dump_mode": "all"}, {"dump": "on", "dump_mode": "all"}),
        ({"dump_debug": "on"}, {"dump": "off", "op_debug": "all"}),
        ({"dump_data": "stats"}, {"dump": "off", "op_stats": "all"}),
        ({}, {}),
    ],
)
def test_acl(read, dump, expected):
    assert read({"dump": dump}) == expected


KERNEL = "Default/network-WithLossCell/_backbone-Net/body-SequentialCell/0-Dense/MatMul-op1"


@pytest.mark.parametrize(
    ("common", "expected"),
    [
        ({"dump_mode": 0, "net_name": "Net", "kernels": ["fc1"], "iteration": "all"}, {}),
        ({"iteration": "0|5-8", "input_output": 2}, {"dump_step": "0|5-8", "dump_mode": "output"}),
        ({"dump_mode": 1, "kernels": [KERNEL, "head"]}, {"dump_layers": "body.0; head"}),
        ({"saved_data": "statistic"}, {"dump": "off", "op_stats": "all"}),
        ({"saved_data": "full"}, {"op_stats": "all"}),
        ({"op_debug_mode": 1}, {"dump": "off", "op_debug": "aicore_overflow"}),
    ],
)
def test_mindspore(read, common, expected):
    assert read({"common_dump_settings": common}) == {"dump": "on", "dump_step": "all", "dump_mode": "all"} | expected


@pytest.mark.parametrize("path", ["/no/such/home/output", "D:\\dumps", "given"])
def test_another_machines_path_gives_way_to_the_run(read, config, path):
    assert "dump_path" not in read({"dump": {"dump_path": path}})
    assert f"given:3: {path}" in config.messages


def test_a_path_that_can_be_made_is_used(read, tmp_path):
    assert read("ge.exec.dumpPath=dumps") == {"dump_path": str(tmp_path / "dumps")}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"dump": {\n"dump_mode": "both"}}', "acl.json:2: "),
        ('{"dump": {\n\n"dump_list": [],}}', "acl.json:3: "),
        ('{"dump": {"dump_list": [3]}}', "dump_list"),
        ('{"dump": {"dump_list": [{"layer": [{}]}]}}', "layer"),
        ('{"common_dump_settings": {"dump_mode": 1}}', "kernels"),
        ('{"common_dump_settings": {"input_output": 7}}', "input_output"),
        ("[]", "object"),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_bad_json_is_refused(config, text, cause):
    Path("acl.json").write_text(text)
    assert cause in config.refusal("--config", "acl.json")


def sizes(name, *attributes):
    return f'name: "{name}"\n' + "".join(f'attrs {{ key: "{key}" value {{ {value} }} }}\n' for key, value in attributes)


def test_endpoints_are_sized_by_a_text_file_unless_a_setting_beside_it_says_otherwise(config):
    text = sizes("recent", ("QueueDepth", "i: 64"), ("queuebytebudget", "i: 2048"), ("Note", "b: true"))
    Path("sizes").write_bytes(f"# Mine.\n{text}".replace("\n", "\r").encode("utf-8-sig"))
    rows = config.rows("--endpoints", "sizes", "--endpoint-recent-depth", 5)
    assert rows["endpoint_recent_bytes"] == {"key": "endpoint_recent_bytes", "value": "2KiB", "origin": "sizes:2"}
    assert rows["endpoint_recent_depth"]["value"] == "5"
    assert "'Note'" in config.messages


def test_printed_endpoints_read_back(config):
    Path("sizes").write_text(text := config("endpoints", "--endpoint-dumps-bytes", "3G"))
    assert config("--endpoints", "sizes", "endpoints") == text
    assert config("get", "endpoint.dumps.bytes", "--endpoints", "sizes") == "3GiB\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (sizes("q0"), "stats"),
        (sizes("stats", ("QueueDepth", "i: 0")), "1 or more"),
        (sizes("stats", ("QueueDepth", 's: "64"')), "an integer"),
        (sizes("status", ("QueueEnqueuePolicy", 's: "FIFO"')), "always OVERWRITE"),
        (sizes("control", ("QueueNodeAction", "i: 0")), "always 1"),
    ],
)
def test_bad_endpoints_are_refused(config, text, cause):
    Path("sizes").write_text(text)
    message = config.refusal("--endpoints", "sizes")
    assert "sizes:1: " in message
    assert cause in message
