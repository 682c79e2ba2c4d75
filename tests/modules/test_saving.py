import json
import os
import subprocess
import sys
from dataclasses import make_dataclass
from functools import partial, wraps
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import hotlap
from hotlap.graphs.calls import flatten, form_from_json, form_to_json, unflatten
from hotlap.guard.digest import settings_digest
from hotlap.tuning import saved
from hotlap.tuning.saved import Archive
from tests.models import calls, prompts, reasons, tiny
from tests.modules.toys import Frozen, Net, candidates, data, frozen, notes, winners

X = torch.ones(2, 8)
# Net(), tuned on [X] with batch_sizes=[1, 4] and strategy="onnxruntime". Later formats must still read it.
VERSION_1 = Path(__file__).parent / "fixtures" / "version-1.hotlap"
quickly = settings(max_examples=60, derandomize=True, deadline=None)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tuned.hotlap"


@pytest.fixture
def same_machine(monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(saved, "environment", lambda _: Archive.read(VERSION_1).data["environment"])


@pytest.fixture
def other_machine(monkeypatch):
    def move():
        real = saved.environment
        monkeypatch.setattr(saved, "environment", lambda roots: real(roots) | {"GPU": "Abacus 9"})

    return move


@pytest.fixture
def exported(file):
    pytest.importorskip("onnxruntime")
    hotlap.save(hotlap.tune(Net(), [X], batch_sizes=[1, 4], strategy="onnxruntime"), file)
    return file


def test_a_file_without_settings_is_built_again(same_machine):
    model = hotlap.load(Net(seed=1), VERSION_1)
    x = torch.randn(3, 8)
    assert_close(model(x), Net(seed=1)(x), rtol=1e-4, atol=1e-4)
    assert (winners(model), calls(model)) == ({"forward": "onnxruntime"}, (1, 0))
    assert "built again from the saved choice" in notes(model)
    assert "loaded in" in str(hotlap.report(model)) and "['batch0', 8]" in str(hotlap.report(model))


def test_an_artefact_loads_without_a_build_and_has_a_screen_even_if_the_file_has_none(exported, monkeypatch):
    monkeypatch.delattr("hotlap.backends.onnxruntime.OnnxRuntime.build")
    archive = Archive.read(exported)
    del archive.data["modules"][0]["routes"][0]["screen"]
    archive.write(without_screen := exported.with_name("older.hotlap"))
    x = torch.randn(3, 8)
    for path in (exported, without_screen):
        model = hotlap.load(Net(), path)
        assert_close(model(x), Net()(x), rtol=1e-4, atol=1e-4)
        assert model(x * torch.nan).isnan().all() and "x holds a NaN" in reasons(model)
        assert (winners(model), calls(model), notes(model)) == ({"forward": "onnxruntime"}, (1, 1), "")


def test_a_file_with_a_screen_has_version_2_because_the_first_reader_would_ignore_it(exported):
    archive = Archive.read(exported)
    assert archive.data["modules"][0]["routes"][0]["screen"] and archive.version == 2


def test_an_artefact_with_other_weights_is_an_error(exported):
    model = Net()
    model.head.weight[1, 1] += 1e-6
    with pytest.raises(hotlap.HotlapError, match="holds other weights"):
        hotlap.load(model, exported)
    assert "forward" not in vars(model)
    hotlap.save(model := hotlap.load(Net(), exported), exported)
    assert data(hotlap.load(Net(), exported))["graphs"] == data(model)["graphs"]
    model.head.weight.add_(1)
    with pytest.raises(hotlap.HotlapError, match="weights have changed"):
        hotlap.save(model, exported)


def test_a_file_for_another_model_is_an_error(exported, monkeypatch):
    for other in (Net(9), Net().double(), tiny()):
        with pytest.raises(hotlap.HotlapError, match="made for another model"):
            hotlap.load(other, exported)
    model = Net()
    model.scale = 3.0
    monkeypatch.setattr("hotlap.modules.saving.settings_digest", lambda _: settings_digest(Net()))  # It goes unseen.
    with pytest.raises(hotlap.HotlapError, match="gives other results"):
        hotlap.load(model, exported)


def test_a_model_that_has_come_to_keep_state_is_refused_and_left_as_it_was(file, monkeypatch):
    frozen(model := Net(), [X])
    hotlap.save(model, file)
    monkeypatch.setattr(Net, "forward", lambda self, x: self.head(x) + 0 * self.shift.add_(1))
    with pytest.raises(hotlap.HotlapError, match="changes its own state"):
        hotlap.load(model := Net(), file, backends=[Frozen()])
    assert torch.equal(model.shift, torch.ones(3))


def test_elsewhere_it_rebuilds_from_the_choices_and_says_so(file, other_machine, caplog):
    frozen(model := Net(), [X], batch_sizes=[1, 4])
    hotlap.save(model, file)
    with pytest.raises(hotlap.HotlapError, match="pass it as backends"):
        hotlap.load(Net(), file)
    model.scale = 5.0
    assert torch.equal(hotlap.load(model, file, backends=[Frozen()])(X), Net.forward(model, X))
    assert calls(model) == (1, 0)
    other_machine()
    model = hotlap.load(Net(seed=1), file, backends=[Frozen()])
    assert torch.equal(model(X[:1]), Net(seed=1)(X[:1])) and calls(model) == (1, 0)
    assert "GPU was none, and is Abacus 9" in notes(model) and "Abacus 9" in caplog.text
    model = hotlap.load(Net(), file, backends=[Frozen(factor=1.05)])
    assert (winners(model), candidates(model)["frozen"]["status"]) == ({"forward": "eager"}, "wrong")


CEILING = 50.0


def below_ceiling(x):
    return x.clamp(max=CEILING)


class Limited(nn.Module):
    """Its limits do not matter for X, so verifying on X tells nothing about them."""

    def __init__(self):
        super().__init__()
        self.weight, self.config = nn.Parameter(torch.ones(8)), SimpleNamespace(limit=50.0, name_or_path="here")
        self.mode, self.bounds, self._limit, self.tables = "open", (0, 50), torch.tensor(50.0), [torch.tensor(50.0)]
        self.activation, self.last = torch.relu, partial(torch.clamp, max=50)
        self.eval()

    def cap(self, x):
        return below_ceiling(x)

    def forward(self, x):
        x = (x * self.weight).clamp(*self.bounds).clamp(max=self.config.limit).clamp(max=self._limit)
        x = self.last(self.activation(self.cap(x.minimum(self.tables[0]))))
        return x.clamp(max=5) if self.mode in {"limited", "capped"} else x


@pytest.fixture
def limited(file):
    pytest.importorskip("onnxruntime")
    hotlap.save(model := hotlap.tune(Limited(), [X], strategy="onnxruntime"), file)
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda model, patch: setattr(model, "mode", "limited"),
        lambda model, patch: setattr(model.config, "limit", 5.0),
        lambda model, patch: setattr(model, "bounds", (0, 5)),
        lambda model, patch: model._limit.fill_(5),
        lambda model, patch: model.tables[0].fill_(5),
        lambda model, patch: setattr(model, "activation", nn.functional.relu6),
        lambda model, patch: setattr(model, "last", partial(torch.clamp, max=5)),
        lambda model, patch: patch.setitem(globals(), "CEILING", 5.0),
    ],
)
def test_an_artefact_is_not_used_for_other_settings(limited, file, monkeypatch, change):
    change(model := Limited(), monkeypatch)
    expected = model(X * 9)
    assert_close(hotlap.load(model, file)(X * 9), expected)
    assert expected.max() < 9 and calls(model) == (1, 0) and "code or settings differ" in notes(model)


def test_a_setting_changed_before_saving_is_not_taken_for_the_artefacts(limited, file):
    model = Limited()
    limited.mode = model.mode = "limited"
    hotlap.save(limited, file)
    assert hotlap.load(model, file)(X * 9).max() == 5


def test_the_same_settings_need_no_build(limited, file, monkeypatch):
    monkeypatch.delattr("hotlap.backends.onnxruntime.OnnxRuntime.build")
    model = Limited().train()
    model.config.name_or_path = "elsewhere"
    assert (winners(hotlap.load(model, file)), notes(model)) == ({"forward": "onnxruntime"}, "")


@pytest.mark.slow
def test_the_digest_of_settings_is_the_same_in_every_process():
    pytest.importorskip("diffusers")
    script = """
from diffusers import UNet2DModel
from hotlap.guard.digest import settings_digest
from tests.modules.test_saving import Limited, tiny
print([settings_digest(model) for model in (UNet2DModel(block_out_channels=[32] * 4), Limited(), tiny())])
"""
    run = partial(subprocess.check_output, [sys.executable, "-c", script], cwd=Path(__file__).parents[2])
    assert len({run(env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"}) == 1


def with_config(config):
    model = Limited()
    model.config = config
    return model


def with_class_attribute(limit):
    return type("Own", (Limited,), {"ends": (0, limit), "forward": lambda self, x: x.clamp(*self.ends)})()


def with_decorator(limit):
    @wraps(Limited.forward)
    def forward(self, x):
        return Limited.forward(self, x).clamp(max=limit)

    return type("Own", (Limited,), {"forward": forward})()


def with_object(limit):
    model = type("Own", (Limited,), {"forward": lambda self, x: x.clamp(max=max(self.options.limits))})()
    model.options = type("Options", (), {})()
    model.options.limits = {limit}
    model.options.unread = os.urandom(8)
    return model


def with_method(limit):
    model = type("Own", (Limited,), {"forward": lambda self, x: self.cap(x)})()
    holder = type("Cap", (), {"apply": lambda self, x: x.clamp(max=self.highest)})()
    holder.highest, model.cap = limit, holder.apply
    return model


def with_module(limit):
    model = with_object(limit)
    options, model.options = model.options, ModuleType("options")
    vars(model.options).update(vars(options))
    return model


def with_listed_layer(limit):
    model = Limited()
    model.tables.append(nn.Sequential(nn.Hardtanh(0, limit)))
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda limit: with_config(type("Config", (), {"limit": limit})()),
        lambda limit: with_config(make_dataclass("Config", ["limit"], slots=True)(limit)),
        with_class_attribute,
        with_decorator,
        with_object,
        with_method,
        with_module,
        with_listed_layer,
    ],
)
def test_settings_outside_an_instances_dict_are_in_the_digest(make):
    assert settings_digest(make(50)) == settings_digest(make(50)) != settings_digest(make(5))


@pytest.mark.parametrize(
    "limit", ["helpers.LIMIT", "helpers.Settings.limit", "Settings.limit", "made.limit", "helpers.find()", "find()"]
)
def test_settings_in_another_file_of_the_users_are_in_the_digest(limit, monkeypatch):
    def digest(value, unread):
        files = {
            "helpers": f"LIMIT, UNREAD = {value}, {unread}\nclass Settings: limit = LIMIT\nmade = Settings()\n"
            "def find(): return LIMIT",
            "network": "import helpers, torch\nfrom helpers import *\n"
            f"class Own(torch.nn.Module):\n def forward(self, x): return x.clamp(max={limit})",
        }
        for name, source in files.items():
            monkeypatch.setitem(sys.modules, name, ModuleType(name))
            exec(source, vars(sys.modules[name]))
        return settings_digest(sys.modules["network"].Own())

    assert digest(50, unread=1) == digest(50, unread=2) != digest(5, unread=1)


def test_a_decorator_from_another_file_of_the_users_is_in_the_digest():
    def digest(limit):
        helpers = {"__name__": "helpers", "inner": Limited.forward}
        exec(f"def forward(self, x): return inner(self, x).clamp(max={limit})", helpers)
        return settings_digest(type("Own", (Limited,), {"forward": wraps(Limited.forward)(helpers["forward"])})())

    assert digest(50) == digest(50) != digest(5)


def test_a_method_may_wrap_a_builtin():
    def digest(builtin):
        return settings_digest(type("Own", (Limited,), {"cap": wraps(builtin)(lambda self, x: x)})())

    assert digest(len) == digest(len) != digest(abs)


def test_settings_may_hold_anything():
    model = Limited()
    model.tables += [model.tables, model, torch.eye(2).to_sparse(), {None: object()}, print, model.forward]
    assert settings_digest(model) == settings_digest(model) != settings_digest(Limited())


@pytest.mark.parametrize(("cache", "backend"), [("static", "fused"), ("no_cache", "eager")])
def test_a_language_model(file, untimed, monkeypatch, cache, backend):
    options = prompts(4) | {"max_new_tokens": 3}
    hotlap.save(hotlap.tune(tiny(), cache=cache, strategy=backend, batch_sizes=[1]), file)
    with monkeypatch.context() as patch:
        patch.delattr("hotlap.llm.tune.search")
        model = hotlap.load(tiny(seed=1), file)
    assert torch.equal(model.generate(**options), tiny(seed=1).generate(**options))
    assert (winners(model)["decode"], calls(model), notes(model)) == (backend, (1, 0), "")
    assert "config differs" in notes(
        hotlap.load(tiny(rope_parameters={"rope_type": "default", "rope_theta": 50.0}), file)
    )
    with pytest.raises(hotlap.HotlapError, match="another model"):
        hotlap.load(tiny("gpt2"), file)


@pytest.mark.slow
def test_a_new_process_loads_an_aot_model_without_the_compiler(file):
    hotlap.save(hotlap.tune(Net(), [X], batch_sizes=[1, 9], strategy="inductor_aot"), file)
    script = f"""
import sys, torch, hotlap
from tests.modules.toys import Net
torch.set_num_threads({torch.get_num_threads()})
with torch.no_grad():
    model, x = hotlap.load(Net(), sys.argv[1]), torch.ones(3, 8)
    torch.testing.assert_close(model(x), Net()(x), rtol=1e-4, atol=1e-4)
assert "torch._inductor.compile_fx" not in sys.modules
print(hotlap.report(model).to_json())
"""
    done = subprocess.run([sys.executable, "-c", script, file], capture_output=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["graphs"][0]["winner"], report["calls"]["tuned"], report["notes"]) == ("inductor_aot", 1, [])


def test_bad_files_and_paths(file):
    content = VERSION_1.read_bytes()
    for bad, message in [
        (b"", "not a hotlap file"),
        (content[:-1], "damaged"),
        (content[:7] + b"\3" + content[8:], "upgrade hotlap"),
        (Archive({"calls": []}).to_bytes(), "no tuning result"),
    ]:
        file.write_bytes(bad)
        with pytest.raises(hotlap.HotlapError, match=message):
            hotlap.load(Net(), file)
    with pytest.raises(hotlap.HotlapError, match="cannot read"):
        hotlap.load(Net(), file.parent)
    with pytest.raises(hotlap.HotlapError, match="not tuned"):
        hotlap.save(Net(), file)
    with pytest.raises(hotlap.HotlapError, match="create the folder"):
        hotlap.save(hotlap.tune(Net(), [X], backends=[]), file.parent / "missing" / "file")


@quickly
@given(st.data())
def test_any_damage_is_noticed(draw):
    content = bytearray(VERSION_1.read_bytes())
    place = draw.draw(st.integers(0, 60) | st.integers(0, len(content) - 1))
    if draw.draw(st.booleans()):
        content[place] ^= draw.draw(st.integers(1, 255))
    else:
        del content[place:]
    with pytest.raises(hotlap.HotlapError):
        Archive.from_bytes(bytes(content), "the file")


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
LEAVES = PLAIN | st.sampled_from([X, torch.half, torch.device("cpu")])


@quickly
@given(st.recursive(LEAVES, lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(PLAIN, v), max_leaves=8))
def test_the_form_of_any_call_survives_json(value):
    form = flatten(value, tensors := [])
    assert form_from_json(json.loads(json.dumps(form_to_json(form)))) == form
    assert repr(unflatten(form, iter(tensors))) == repr(value)
