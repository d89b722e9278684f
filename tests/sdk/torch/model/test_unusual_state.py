"""State that is not a plain parameter or buffer."""

import copy

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.ao import quantization

from fedscaffold import InvalidRequest
from fedscaffold.torch import load
from tests.sdk.torch.slope import Slope, descend

pytestmark = pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated")


class Counting(Slope):
    def __init__(self, count, pack=torch.tensor):
        super().__init__()
        self.count, self._pack = count, pack

    def get_extra_state(self):
        return self._pack(self.count)

    def set_extra_state(self, state):
        self.count = state["count"] if isinstance(state, dict) else state.item()


def in_a_dict(count):
    return {"count": count}


def a_round(sites, model, **options):
    return sites.torch_round(model, optim.SGD(model.parameters(), lr=0.1), **options)


def test_extra_state_in_a_tensor_travels(federate):
    sites, site, other = federate(Counting(2)), Counting(7), Counting(9)
    with a_round(sites, site):
        assert site.count == 2
        site.count += 1
    load(other, sites.job.weights())
    assert other.count == 3


def test_a_module_that_keeps_its_extra_state_cannot_change_the_weights():
    class Keeping(Counting):
        def set_extra_state(self, state):
            self.count = state.add_(1)

    weights = {"w": np.zeros(3), "_extra_state": np.zeros(2)}
    load(Keeping(0), weights)
    assert not weights["_extra_state"].any()


def test_local_extra_state_survives_a_restart(federate, tmp_path):
    sites, site = federate(Counting(2), local=["_extra_state"]), Counting(7)
    with a_round(sites, site, state_dir=tmp_path):
        site.count += 1
    loaded, restarted = Counting(0), Counting(0)
    load(loaded, sites.job.weights(), state_dir=tmp_path)
    with a_round(sites, restarted, state_dir=tmp_path):
        assert (loaded.count, restarted.count) == (8, 8)


def test_extra_state_that_cannot_travel_gets_a_warning_by_name(federate):
    site = Counting(7, in_a_dict)
    with pytest.warns(UserWarning, match="cannot carry '_extra_state'"):
        sites = federate(Counting(2, in_a_dict))
    with pytest.warns(UserWarning, match="cannot carry '_extra_state'"), a_round(sites, site):
        pass
    with pytest.warns(UserWarning, match="cannot carry '_extra_state'"):
        load(site, sites.job.weights())
    assert site.count == 7


@pytest.mark.filterwarnings("error:a job cannot carry")
def test_extra_state_that_is_listed_as_local_gets_none(federate):
    sites, site = federate(Counting(2, in_a_dict), local=["_extra*"]), Counting(7, in_a_dict)
    with a_round(sites, site):
        assert site.count == 7


def test_state_that_a_module_saves_but_does_not_load_must_be_the_jobs(federate):
    class Forgetful(Counting):
        set_extra_state = nn.Module.set_extra_state

    weights = federate(Forgetful(2)).job.weights()
    load(Forgetful(2), weights)
    with pytest.raises(InvalidRequest, match=r"has '_extra_state', but its load_state_dict\(\)"):
        load(Forgetful(7), weights)


def test_a_module_can_refresh_what_follows_from_its_weights(federate):
    class Caching(Slope):
        def load_state_dict(self, state_dict, strict=True):
            outcome = super().load_state_dict(state_dict, strict)
            self.total = self.w.sum().item()
            return outcome

    site = Caching()
    with a_round(federate({"w": np.ones(3)}), site):
        assert site.total == 3


def test_a_parameter_that_state_dict_renames_is_still_loaded():
    class Renaming(Slope):
        def state_dict(self, **options):
            return {"renamed": super().state_dict(**options)["w"]}

        def load_state_dict(self, state_dict):
            raise NotImplementedError

    model = Renaming()
    load(model, {"renamed": np.ones(3)})
    assert model.w.tolist() == [1, 1, 1]


def test_a_model_on_the_meta_device_is_not_left_unloaded():
    with pytest.raises(InvalidRequest, match="meta device"):
        load(Slope().to("meta"), {"w": np.ones(3)})


def quantized(seed, kind):
    torch.manual_seed(seed)
    base = quantization.quantize_dynamic(nn.Sequential(kind(4, 4)))
    return nn.ModuleDict({"base": base, "head": Slope()})


@pytest.mark.parametrize("kind", [nn.Linear, nn.LSTM])
def test_a_quantized_base_must_be_the_jobs(federate, kind):
    sites, same, other = federate(quantized(0, kind)), quantized(0, kind), quantized(1, kind)
    optimizer = optim.SGD(same.parameters(), lr=0.1)
    with sites.torch_round(same, optimizer):
        descend(same.head, optimizer, 1.0)
    assert sites.job.weights()["head.w"].tolist() == [-0.1] * 3
    reason = r"'base\.0\.\S+' cannot be loaded.*the same base"
    with pytest.raises(InvalidRequest, match=reason):
        load(other, sites.job.weights())
    with pytest.raises(InvalidRequest, match=reason), a_round(sites, other):
        pass


def test_a_job_without_a_quantized_bases_fingerprint_trains_with_a_warning(federate):
    site = quantized(0, nn.Linear)
    plain = {n: t.numpy(force=True) for n, t in site.state_dict().items() if "packed" not in n}
    sites = federate(plain, buffers=["base.0.scale"])
    with pytest.warns(UserWarning, match="cannot carry 'base.0._packed"), a_round(sites, site):
        pass


def test_a_causal_mask_is_frozen(federate):
    model = Slope()
    model.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(3))
    sites, site = federate(model), copy.deepcopy(model)
    site.mask.zero_()
    with a_round(sites, site) as run:
        assert torch.equal(site.mask, model.mask)
    assert run.receipt.status == "accepted"


QUANTIZATIONS = {
    "default": lambda: quantization.get_default_qat_qconfig("x86"),
    "weights by channel": lambda: quantization.QConfig(
        activation=nn.Identity, weight=quantization.default_per_channel_weight_fake_quant
    ),
}


def prepared_for_quantization(config):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), quantization.DeQuantStub())
    model.qconfig = config()
    return quantization.prepare_qat(model)


@pytest.mark.parametrize("config", QUANTIZATIONS.values(), ids=QUANTIZATIONS)
def test_a_prepare_qat_model_trains_after_the_batch_that_the_refusal_asks_for(federate, config):
    model, site, loaded = (prepared_for_quantization(config) for _ in range(3))
    with pytest.raises(InvalidRequest, match=r"min_val.*run one through the model first"):
        federate(model)
    inputs = torch.randn(8, 4)
    model(inputs)
    sites = federate(model)

    def train(module, optimizer):
        module(inputs * 2).square().mean().backward()
        optimizer.step()

    optimizer = optim.SGD(site.parameters(), lr=0.1)
    with sites.torch_round(site, optimizer):
        train(site, optimizer)
    train(model, optim.SGD(model.parameters(), lr=0.1))
    load(loaded, sites.job.weights())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_a_tied_model_trains_in_a_job_whose_file_dropped_the_alias(federate):
    site = Slope("vw")
    site.v = site.w
    sites, optimizer = federate({"w": np.ones(3)}), optim.SGD(site.parameters(), lr=0.25)
    with sites.torch_round(site, optimizer):
        (site.v + site.w).sum().backward()
        optimizer.step()
    assert sites.job.weights()["w"].tolist() == [0.5] * 3
