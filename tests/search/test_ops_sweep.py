import json

import pytest

from strideguard import cli
from strideguard.patches import torch_version

pytest.importorskip("expecttest")


def test_an_op_without_a_4d_sample_is_tried_on_channels_last(capsys):
    assert cli.main(["ops", "--device=cpu", "--stock", "-k", "fft.fftshift"]) == 1
    assert "aten.roll.default, args[0] channels_last" in capsys.readouterr().out


@pytest.mark.long
def test_the_format_that_one_channel_suggests_is_compared(capsys):
    assert cli.main(["ops", "--device=cpu", "--stock", "-k", "interpolate.bicubic"]) == 1
    assert "suggests another memory format" in capsys.readouterr().out


def test_the_sweep_finds_stock_faults_forward_and_backward_and_none_patched(tmp_path, capsys):
    names = ["-k", "channel_shuffle", "-k", "pad.replicate_negative", "-k", "module nn.LogSigmoid"]
    arguments = ["ops", "--device=cpu", "--modules", "--backward", "--samples=2", *names]
    assert cli.main([*arguments, "--stock", "--json", str(tmp_path / "ops.json")]) == 1
    report = json.loads((tmp_path / "ops.json").read_text())
    guilty = {fault["op"] for entry in report["ops"] for fault in entry["faults"]}
    assert {
        "aten.channel_shuffle.default",
        "aten.replication_pad2d_backward.default",
        "aten.log_sigmoid_forward.default",
    } <= guilty
    assert cli.main(arguments) == 0
    assert "patched: 0 of 3 ops differ from eager" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "sign"),
    [
        (["--dtype=complex64", "-k", "angle"], "aten.angle.default"),
        (["-k", "__radd__", "-k", "sub"], "with alpha="),
        pytest.param(
            ["--modules", "-k", "module nn.TransformerEncoderLayer"],
            "_transformer_encoder_layer_fwd",
            marks=pytest.mark.skipif(
                not (2, 13) <= torch_version() < (2, 16), reason="its fake is missing, or right"
            ),
        ),
    ],
)
def test_other_dtypes_keywords_and_fast_paths_are_swept(arguments, sign, capsys):
    assert cli.main(["ops", "--device=cpu", "--stock", *arguments]) == 1
    assert sign in capsys.readouterr().out
    assert cli.main(["ops", "--device=cpu", *arguments]) == 0
