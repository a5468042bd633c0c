"""Every architecture of transformers gives eager's result, or is refused as it loads.

A seeded sample runs by default. RAPT_ALL_ARCHITECTURES=1 runs them all.
"""

import copy
import os
import random
from contextlib import contextmanager

import pytest
import torch
from torch.utils._pytree import tree_leaves

import rapt
from plain import assert_near

transformers = pytest.importorskip("transformers")
from transformers.models.auto import modeling_auto  # noqa: E402

from tiny_models import inputs_for, left_padded, shrunk  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

MODELS = modeling_auto.MODEL_MAPPING_NAMES
GENERATORS = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
REFUSAL = 'does not support attn_implementation="rapt"'
MAX_PARAMETERS = 30e6

REFUSED = ["bloom", "mpnet", "mpt", "git", "minimax_m3_vl_text"]
# Each of these treats its mask or its keywords in a way of its own.
SERVED = ["pegasus_x", "splinter", "deepseek_v32", "inkling2_text", "qwen2_5_vl_vision"]


def sample(names, count):
    every = os.environ.get("RAPT_ALL_ARCHITECTURES") == "1"
    return sorted(names) if every else random.Random(0).sample(sorted(names), count)


@pytest.fixture(autouse=True)
def registered():
    rapt.transformers.register()


@contextmanager
def skipping_if_eager_fails():
    try:
        yield
    except Exception as error:
        pytest.skip(f"the tiny model does not work in eager: {error!r:.100}")


def loader(name, kind=transformers.AutoModel):
    """Returns a function that builds the same tiny model with any implementation."""
    with skipping_if_eager_fails():
        config = shrunk(transformers.AutoConfig.for_model(name))

    def load(implementation, device="cpu"):
        torch.manual_seed(0)
        with torch.device(device):
            model = kind.from_config(copy.deepcopy(config), attn_implementation=implementation)
        return model.eval()

    return load


@torch.no_grad()
def outputs(model):
    """The model's float outputs, at the tokens that are not padding."""
    torch.manual_seed(0)
    inputs = inputs_for(model)
    kept = inputs.get("attention_mask", torch.empty(0, 0)).bool()
    return [
        x[kept] if x.shape[:2] == kept.shape else x
        for x in tree_leaves(model(**inputs))
        if isinstance(x, torch.Tensor) and x.is_floating_point()
    ]


def generated_logits(model):
    torch.manual_seed(0)
    options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "eos_token_id": None}
    return model.generate(
        **left_padded(), **options, return_dict_in_generate=True, output_logits=True
    ).logits


def is_refused(load):
    with skipping_if_eager_fails():
        count = load("eager", "meta").num_parameters()
    try:
        load("rapt", "meta")
    except ValueError as error:
        assert REFUSAL in str(error)
        return True
    if count > MAX_PARAMETERS:
        pytest.skip(f"the tiny model still has {count} parameters")
    return False


def assert_as_eager(load, run):
    with skipping_if_eager_fails():
        expected = run(load("eager"))
        assert expected and all(x.isfinite().all() for x in expected), "no finite result"
    model = load("rapt")
    for actual, wanted in zip(run(model), expected, strict=True):
        assert_near(actual, wanted, factor=10)
    with pytest.raises(ValueError, match="output_attentions is True"):
        model(output_attentions=True)


@pytest.mark.parametrize("name", [name for name in REFUSED if name in MODELS])
def test_refused(name):
    with pytest.raises(ValueError, match=REFUSAL):
        loader(name)("rapt", "meta")


@pytest.mark.parametrize("name", SERVED)
def test_served(name):
    assert_as_eager(loader(name), outputs)


@pytest.mark.parametrize("name", sample(MODELS.keys() - {*REFUSED, *SERVED}, 10))
def test_forward(name, record_property):
    if is_refused(load := loader(name)):
        record_property("refused", True)
    else:
        assert_as_eager(load, outputs)


@pytest.mark.parametrize("name", sample(GENERATORS, 5))
def test_generation(name, record_property):
    if is_refused(load := loader(name, transformers.AutoModelForCausalLM)):
        record_property("refused", True)
    else:
        assert_as_eager(load, generated_logits)


def test_one_part_of_a_refused_model_can_use_rapt():
    load = loader("got_ocr2")
    assert is_refused(load)
    model = load({"text_config": "rapt"})
    assert model.language_model.config._attn_implementation == "rapt"
    assert_near(outputs(model)[0], outputs(load("eager"))[0], factor=10)
