import copy
import json

import pytest
import torch
from jobs import ROOT, run

from lockstep.nets.classifiers import build_classifier, find_architecture
from lockstep.nets.tfnas import TfNas, check_config
from lockstep.nets.weights import fit_weights, read_state
from lockstep.support.errors import UsageError

EXAMPLE = json.loads((ROOT / "models/tfnas_example.json").read_text())


def test_the_search_checkpoint_parses_to_the_config(shared):
    found = find_architecture(str(shared / "reference/tfnas-searched.pth.tar")).arguments["config"]
    assert found == json.loads((shared / "reference/tfnas-model.config").read_text())


def test_original_weights_give_the_expected_logits(shared, fill, tmp_path):
    expected = json.loads((shared / "reference/tfnas-expected.json").read_text())
    state = fill.filled_state_dict(expected["shapes"], expected["gain"])
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{key}": value for key, value in state.items()}}, tmp_path / "w.pth.tar"
    )
    network = build_classifier(find_architecture(str(shared / "reference/tfnas-model.config")), 1000, False).eval()
    assert {key: list(value.shape) for key, value in network.state_dict().items()} == expected["shapes"]
    fit_weights(network, read_state(tmp_path / "w.pth.tar"), "w", whole=True)
    logits = network(fill.noise("input", expected["input"]))[:, :20]
    torch.testing.assert_close(logits, torch.tensor(expected["first_20_logits"]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("kernel_size", 4),
        ("act_func", "gelu"),
        ("in_channels", 7),
        ("groups", 5),
        ("name", "X"),
        ("strid", 1),
        ("bias", None),
    ],
)
def test_a_malformed_config_names_the_layer_and_field(field, value):
    config = copy.deepcopy(EXAMPLE)
    config["stage2"][1][field] = value
    with pytest.raises(UsageError, match=rf"model.config, layer stage2\[1\].* field {field}"):
        check_config(config, "model.config")


def test_drop_connect_grows_with_depth():
    network = TfNas(EXAMPLE, 10, drop_path_rate=0.2)
    assert [network.second_stem.drop_path.drop_prob, network.stage5[1].drop_path.drop_prob] == pytest.approx(
        [0.02, 0.18]
    )
    assert network.stage1[0].drop_path is None


def test_order_shuffle_and_norms_without_statistics():
    config = copy.deepcopy(EXAMPLE)
    config["feature_mix_layer"] |= {"ops_order": "bn_act_weight", "groups": 2, "has_shuffle": True, "affine": False}
    config["classifier"] |= {"use_bn": True, "affine": True, "act_func": "tanh"}
    check_config(config, "c")
    network, x = TfNas(config, 10), torch.randn(2, 192, 3, 3)
    layer = network.feature_mix_layer
    normed = torch.nn.functional.batch_norm(x, None, None, training=True)
    torch.testing.assert_close(layer.eval()(x), torch.channel_shuffle(layer.conv(torch.nn.functional.silu(normed)), 2))
    assert network.classifier.bn.num_features == 10


def test_the_run_saves_its_config(quick, tmp_path):
    run(*quick, "--model", "tfnas_example", "--epochs", "1", "--output", tmp_path).ok()
    expected = EXAMPLE | {"classifier": EXAMPLE["classifier"] | {"out_features": 3}}
    assert json.loads((tmp_path / "best/model.config").read_text()) == expected
    assert json.loads((tmp_path / "model.config").read_text()) == expected
