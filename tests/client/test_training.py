import copy
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity

from cxrfed.client.config.policy import Policy
from cxrfed.client.device import choose_device, is_out_of_memory, release_freed_memory, to_input
from cxrfed.client.images.cache import FilmCache
from cxrfed.client.refusal import Refuse
from cxrfed.client.scoring import scores as scoring
from cxrfed.client.training import accelerate, feed
from cxrfed.client.training.augment import augment
from cxrfed.client.training.depthwise import convolve
from cxrfed.client.training.loop import make_optimizer, round_seed
from cxrfed.client.training.loss import label_loss
from cxrfed.common.config.settings import ModelSpec, Preprocessing, Simulation
from cxrfed.common.errors import InputError
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.network import Classifier, Stage
from cxrfed.common.models.predictor import Predictor
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.protocol.messages import Code, Describe, Evaluate, Weights
from cxrfed.common.protocol.vector import to_vector
from cxrfed.server.jobs.pretrained import starting_model
from cxrfed.simulation.phantoms import PhantomSite, write_site
from cxrfed.simulation.sites import SimulatedSite
from tests.support import TINY, metrics, needs_gpu, plain_recipe, simulate
from tests.visits import Visit

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
# Random weights switch these off in the default recipe.
FROZEN = ["recipe.freeze_statistics=true", "recipe.frozen_stages=2"]
RECIPES = [pytest.param(FROZEN, id="default"), pytest.param(["recipe=fedavg"], id="fedavg")]


@pytest.fixture(autouse=True)
def every_fast_path(monkeypatch):
    monkeypatch.setenv(accelerate.SWITCH, "cuda")


@pytest.mark.parametrize("level", ["off", "on"])
def test_a_federation_of_one_equals_plain_training(sites, tmp_path, monkeypatch, level):
    monkeypatch.setenv(accelerate.SWITCH, level)
    words = [*TINY, "recipe=fedavg", "recipe.keep_optimizer=true", "rounds=3", "recipe.learning_rate=0.001"]
    site = write_site(tmp_path / "data" / "alone", PhantomSite((12, 12, 12)))
    sheet = site / "labels.csv"
    sheet.write_text(sheet.read_text().replace(",val", ",train"))  # so that the last round is the one kept
    run = simulate(tmp_path / "run", *words, data=site.parent)

    settings = parse_settings(Simulation, words)
    films = SimulatedSite("alone", (site,)).read_films(settings, settings.spec).splits["train"]
    images, labels = to_input(films.pixels(), torch.device("cpu")), torch.tensor(films.labels[:, 0])
    plain = starting_model(settings)
    network = plain.stages[0].train()
    network.head.drop0.p, network.head.drop1.p = 0.7, 0.5
    optimizer = torch.optim.Adam(network.parameters(), 0.001, fused=True)
    for epoch in (1, 2, 3):
        torch.manual_seed(round_seed(0, "alone", epoch, 0))
        for batch in torch.randperm(len(films)).tensor_split(2):
            optimizer.zero_grad()
            with accelerate.for_training(network):
                logits = network(augment(images[batch], "paper"))
            label_loss(logits, torch.eye(3).bool()[labels[batch]]).mean().backward()
            optimizer.step()
    assert metrics(run)["kept_round"] == 3
    assert np.array_equal(to_vector(load_model(run / "model")[0]), to_vector(plain))


def test_the_loss_is_cross_entropy_and_sums_over_a_coarse_label():
    logits, allowed = torch.randn(2, 3), torch.tensor([[0, 0, 1], [1, 1, 0]]).bool()
    chances = logits.softmax(dim=1)
    assert torch.allclose(label_loss(logits, allowed), -torch.stack([chances[0, 2], 1 - chances[1, 2]]).log())


@pytest.mark.parametrize(
    ("backbone", "side", "frozen"),
    [
        ("efficientnet_b0", 64, True),
        ("efficientnet_b0", 75, True),
        ("efficientnet_b0", 64, False),
        ("efficientnet_b0", 75, False),
        ("efficientnet_b3", 48, False),
        ("tf_efficientnet_b0", 48, False),
        ("efficientnetv2_rw_t", 48, False),
        ("efficientnet_blur_b0", 48, False),
        ("mobilenetv1_100", 48, False),
        ("mobilenetv2_100", 48, False),
        ("semnasnet_075", 48, False),
    ],
)
def test_fused_arithmetic_gives_the_same_outputs_gradients_and_statistics(backbone, side, frozen):
    torch.manual_seed(0)
    plain = Stage(ModelSpec(backbone, preprocessing=Preprocessing(side)), 3, (0, 0)).double()
    for parameter in plain.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # a new network's biases are all zero
    films = torch.rand(4, 1, side, side).double()
    torch.optim.swa_utils.update_bn([torch.rand_like(films)], plain)
    fast = copy.deepcopy(plain.train(not frozen))
    expected = plain.features(films)
    with accelerate.for_training(fast):
        found = fast.features(films)
    assert torch.allclose(found, expected, rtol=1e-7, atol=1e-7) and not torch.equal(found, expected)
    for one, other in zip(plain.buffers(), fast.buffers()):
        assert torch.allclose(one, other, rtol=1e-7, atol=1e-7)
    assert torch.equal(fast.features(films), expected)
    for features in (expected, found):
        features.square().sum().backward()
    for one, other in zip(plain.backbone.parameters(), fast.backbone.parameters()):
        assert torch.allclose(one.grad, other.grad, rtol=1e-5, atol=1e-5)


@given(st.sampled_from([3, 5]), st.integers(1, 2), st.integers(1, 12), st.integers(1, 12), st.booleans())
def test_depthwise_gradients_are_pytorchs_own_for_maps_of_any_size(size, stride, height, width, halved):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(16, 16, size, stride, size // 2, groups=16)
    maps = torch.randn(3, 16, height, width).contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=halved):
        fast = convolve(conv, conv.weight, conv.bias, maps)
    assert "Depthwise" in fast.grad_fn.name() and fast.dtype == (torch.bfloat16 if halved else torch.float32)
    gradient, inputs = torch.randn(fast.shape), [maps, conv.weight, conv.bias]
    for found, expected in zip(*(torch.autograd.grad(each, inputs, gradient) for each in (fast, conv(maps)))):
        assert (found - expected).norm() <= (0.02 if halved else 1e-5) * expected.norm()


@pytest.mark.parametrize("backbone", ["efficientnet_b0", "mobilenetv3_small_050", "legacy_xception"])
def test_every_depthwise_convolution_takes_the_fast_gradient(backbone):
    stage = Stage(ModelSpec(backbone, preprocessing=Preprocessing(32)), 3, (0, 0)).train()
    with accelerate.for_training(stage), torch.profiler.profile(activities=[ProfilerActivity.CPU]) as profile:
        stage(torch.rand(2, 1, 32, 32)).sum().backward()
    taken = sum(event.count for event in profile.key_averages() if event.key == "_DepthwiseBackward")
    assert taken == sum(getattr(module, "groups", 1) > 1 for module in stage.modules()) > 0


@pytest.mark.parametrize(
    ("backbone", "side", "level", "native", "halved"),
    [
        ("efficientnet_b0", 96, "on", True, True),
        ("efficientnet_b0", 64, "on", True, False),
        ("efficientnet_b0", 96, "on", False, False),
        ("efficientnet_b0", 96, "off", True, False),
        ("convnext_atto", 96, "on", True, False),  # its kernels are 7 wide
    ],
)
def test_a_cpu_takes_bfloat16_unasked_only_where_it_is_fast(monkeypatch, backbone, side, level, native, halved):
    monkeypatch.setenv(accelerate.SWITCH, level)
    monkeypatch.setattr(accelerate, "has_bfloat16", lambda device: native)
    stage = Stage(ModelSpec(backbone, preprocessing=Preprocessing(side)), 3, (0, 0))
    assert [accelerate.uses_bfloat16(each, stage) for each in ("auto", "float32", "bfloat16")] == [halved, False, True]


def test_the_switch_leaves_plain_pytorch(monkeypatch):
    model = Classifier(ModelSpec("test_efficientnet", preprocessing=Preprocessing(32)))
    for value, replaced in (("on", True), ("off", False)):
        monkeypatch.setenv(accelerate.SWITCH, value)
        for context in (accelerate.for_scoring(model.stages), accelerate.for_training(model.stages[0])):
            with context:
                assert any("forward" in vars(module) for module in model.modules()) is replaced
        assert not accelerate.on_gpu(torch.device("cuda"))


@pytest.mark.parametrize(
    ("backbone", "last_frozen", "first_trained"),
    [("efficientnet_b0", "blocks.2.", "blocks.3."), ("vit_tiny_patch16_224", "blocks.5.", "blocks.6.")],
)
def test_four_frozen_stages_are_the_first_half_of_a_backbone(backbone, last_frozen, first_trained):
    stage = Stage(ModelSpec(backbone, preprocessing=Preprocessing(32)), 3, (0, 0))
    make_optimizer(stage, plain_recipe(frozen_stages=4), 1e-3)
    names, trained = zip(*((name, each.requires_grad) for name, each in stage.backbone.named_parameters()))
    first = trained.index(True)
    assert names[first - 1].startswith(last_frozen) and names[first].startswith(first_trained)
    assert all(trained[first:])


@pytest.mark.parametrize("side", [32, 75, 224])
def test_a_shift_moves_whole_pixels_and_invents_none(side):
    torch.manual_seed(0)
    film, reach = torch.rand(side, side), side // 16
    padded = np.pad(film.numpy(), reach, "symmetric")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side)).reshape(-1, side, side)
    found = set()
    for moved in augment(film.expand(12, 1, side, side), "shift")[:, 0].numpy():
        gaps = np.array([np.abs(windows[:, :2] - each[:2]).max(axis=(1, 2)) for each in (moved, moved[:, ::-1])])
        flipped, place = np.unravel_index(gaps.argmin(), gaps.shape)
        assert np.allclose(moved[:, ::-1] if flipped else moved, windows[place], atol=1e-4)
        found.add((flipped, place))
    assert len(found) > 6
    assert {flipped for flipped, _ in found} == {0, 1}


@pytest.fixture
def site(tmp_path):
    return write_site(tmp_path / "site", PhantomSite((25, 25, 4)))


def test_small_groups_stay_home(site):
    visit = Visit(site)
    scores = visit.answer(Evaluate(visit.plan, visit.weights, "test"))
    assert (scores.withheld, scores.tally.films[:3].tolist()) == ((2,), [5, 5, 0])

    visit = Visit(site, policy=Policy(min_patients=40))
    assert not visit.answer(Describe(visit.plan)).trains
    with pytest.raises(Refuse):
        visit.train()


def test_a_stage_with_too_few_patients_is_sent_back_unchanged(tmp_path):
    visit = Visit(write_site(tmp_path / "site", PhantomSite((25, 0, 4))), "hierarchy=hierarchical", "recipe=fedavg")
    assert visit.train().part_weights == (17, 17, 0, 0, 17, 0)
    assert [bool(visit.change()[part].any()) for part in visit.layout.stages] == [True, False]


@pytest.mark.parametrize(
    ("policy", "code"),
    [
        (Policy(models=("b0", "resnet*")), Code.POLICY_MODEL),
        (Policy(max_side=31), Code.POLICY_SIDE),
        (Policy(max_epochs=1), Code.POLICY_EPOCHS),
    ],
)
def test_the_policy_limits_the_coordinator(site, policy, code):
    with pytest.raises(Refuse) as caught:
        Visit(site, "recipe.epochs=2", policy=policy).train()
    assert caught.value.code is code


def test_repeated_films_count_against_the_limit_on_epochs(site):
    visit = Visit(site, "recipe=fedavg", policy=Policy(max_epochs=2))
    assert visit.answer(dataclasses.replace(visit.training(), resample_ratios=(2.0,) * 6)).part_weights == (64,) * 5
    with pytest.raises(Refuse):
        visit.answer(dataclasses.replace(visit.training(), resample_ratios=(3.0,) * 6))


def test_a_round_repeats_exactly_even_with_a_kept_optimiser(site):
    visit = Visit(site, "recipe=paper")
    first, second, again = (visit.train(number).weights.vector for number in (1, 2, 2))
    assert np.array_equal(second, again)
    assert not np.array_equal(first, second)


def test_frozen_statistics_stay_as_they_are(site):
    visit = Visit(site, *FROZEN)
    assert visit.change().any()
    assert not visit.change()[~visit.layout.is_parameter].any()


def test_fedprox_holds_a_site_near_the_shared_model(site):
    visits = (Visit(site, *FROZEN, "recipe.min_steps=8", f"recipe.fedprox={mu}") for mu in (0, 100))
    free, held = (np.linalg.norm(visit.change()) for visit in visits)
    assert held < free / 2


def test_site_statistics_replace_the_shared_ones(site):
    visit = Visit(site, "recipe=fedavg", "recipe.site_statistics=true")
    shifted = Weights(visit.weights.layout, visit.weights.vector + 5 * visit.layout.is_variance.astype("f4"))
    one, other = (visit.answer(Evaluate(visit.plan, weights, "test")).tally for weights in (visit.weights, shifted))
    assert one.loss == other.loss


@needs_gpu
def test_auto_trains_on_the_gpu(sites, tmp_path):
    torch.cuda.reset_peak_memory_stats()
    assert metrics(simulate(tmp_path / "run", *TINY, "rounds=2", data=sites))["test"]["all"]["accuracy"] > 0.5
    assert torch.cuda.max_memory_allocated() > 0


def test_a_batch_that_does_not_fit_is_taken_in_parts(site, monkeypatch):
    words = [*FROZEN, "recipe.dropout=[0,0]", "recipe.optimizer=sgd", "recipe.batch_size=16", "recipe.min_steps=1"]
    whole, features, sizes = Visit(site, *words).change(), Stage.features, []

    def cramped(stage, films):
        sizes.append(len(films))
        if len(films) > 3:
            raise torch.OutOfMemoryError
        return features(stage, films)

    monkeypatch.setattr(Stage, "features", cramped)
    assert np.allclose(Visit(site, *words).change(), whole, atol=1e-6)
    assert [size for size in sizes if size > 3] == [16, 8, 4]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_mixed_precision_takes_much_the_same_step(site, recipe, device):
    words = [*recipe, "recipe.optimizer=sgd", "recipe.batch_size=64", "recipe.dropout=[0,0]"]
    words += ["recipe.min_steps=1", "recipe.augmentation=none"]
    full, half = (
        Visit(site, *words, f"recipe.precision={precision}", f"device={device}")
        for precision in ("float32", "bfloat16")
    )
    one, other = (visit.change()[visit.layout.is_parameter] for visit in (full, half))
    assert not np.array_equal(one, other)
    assert np.corrcoef(one, other)[0, 1] > 0.7


@pytest.mark.parametrize(("min_steps", "sizes"), [(1, [16, 16]), (5, [7, 7, 6, 6, 6]), (100, [2] * 16)])
def test_a_small_site_takes_smaller_batches_and_sees_each_film_once(site, monkeypatch, min_steps, sizes):
    visit = Visit(site, "recipe=fedavg", f"recipe.min_steps={min_steps}")
    visit.train()
    features, seen = Stage.features, []
    monkeypatch.setattr(Stage, "features", lambda stage, films: seen.append(len(films)) or features(stage, films))
    visit.train()
    assert seen == sizes


def test_smaller_batches_lower_the_backbones_rate_but_not_the_heads(site, monkeypatch):
    step, rates = torch.optim.SGD.step, set()
    monkeypatch.setattr(
        torch.optim.SGD, "step", lambda self: rates.add(tuple(each["lr"] for each in self.param_groups)) or step(self)
    )
    Visit(
        site,
        "recipe=fedavg",
        "recipe.optimizer=sgd",
        "recipe.learning_rate=0.001",
        "recipe.min_steps=8",
        "recipe.scale_rate=true",
    ).train()
    assert rates == {(0.001 * 2 / 8, 0.001)}


def test_the_head_has_a_rate_of_its_own(site):
    words = ["recipe=fedavg", "recipe.optimizer=sgd", "recipe.batch_size=64"]
    visits = [Visit(site, *words, f"recipe.head_rate={rate}") for rate in (1, 3)]
    plain, tripled = (visit.change() for visit in visits)
    state = visits[0].model.state_dict()
    is_head = np.repeat([".head." in name for name in state], [each.numel() for each in state.values()])
    assert np.abs(plain[is_head & visits[0].layout.is_parameter]).max() > 1e-5
    assert np.allclose(tripled, plain * np.where(is_head & visits[0].layout.is_parameter, 3, 1), atol=1e-6)


@pytest.mark.parametrize(
    ("error", "recognised"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("MPS backend out of memory (MPS allocated: 8.9 GB, max allowed: 9.07 GB)"), True),
        (RuntimeError("Invalid buffer size: 18.00 GB"), True),
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9663676416 bytes."), True),
        (RuntimeError("bad allocation"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (ValueError("films/out of memory.png"), False),
    ],
)
def test_running_out_of_memory_is_recognised_on_every_platform(error, recognised):
    assert is_out_of_memory(error) is recognised


@pytest.mark.parametrize(("build", "cause"), [(None, "built without CUDA"), ("13.0", "CUDA_VISIBLE_DEVICES is ''")])
def test_a_missing_gpu_is_refused_by_cause(monkeypatch, build, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match=cause):
        choose_device("cuda")


@pytest.mark.parametrize("device", DEVICES)
def test_a_real_failure_to_allocate_is_recognised(device):
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**50, device=device)
    assert is_out_of_memory(caught.value)


@pytest.mark.parametrize("device", DEVICES)
def test_resident_pixels_are_read_once_and_train_the_same(site, monkeypatch, device):
    visit, reads, pixels = Visit(site, "recipe=fedavg", f"device={device}"), [], FilmCache.pixels
    monkeypatch.setattr(FilmCache, "pixels", lambda *which: reads.append(1) or pixels(*which))
    monkeypatch.setattr(feed, "_room", lambda device: 0)
    streamed = visit.change()
    monkeypatch.setattr(feed, "_room", lambda device: 1e9)
    assert np.array_equal(visit.change(), streamed)
    reads.clear()
    assert np.array_equal(visit.change(), streamed)
    assert not reads
    release_freed_memory()
    visit.change()
    assert reads


@pytest.fixture
def scored(site):
    """A network whose statistics suit the films, and the films."""
    settings = parse_settings(Simulation, TINY)
    films = SimulatedSite("site", (site,)).read_films(settings, settings.spec).splits["train"]
    torch.manual_seed(0)
    model = Classifier(settings.spec)
    torch.optim.swa_utils.update_bn([to_input(films.pixels(), model.device)], model)
    return model, films


@pytest.mark.parametrize("device", DEVICES)
def test_scoring_in_float16_agrees_and_survives_overflow(scored, monkeypatch, device):
    model, films = scored
    exact = scoring.score(Predictor(model), films)
    monkeypatch.setattr(accelerate, "on_gpu", lambda device: True)
    halved = scoring.score(Predictor(model.to(device)), films)
    assert 0 < np.abs(halved - exact).max() < 0.1 * exact.std()
    backbone = model.stages[0].backbone
    with torch.no_grad():  # the same function, by way of numbers too large for float16
        model.stages[0].deviation /= 1e6
        backbone.conv_stem.weight /= 1e6
    assert np.abs(scoring.score(Predictor(model), films) - exact).max() < 0.1 * exact.std()


def test_scoring_takes_smaller_batches_when_memory_runs_out(scored, monkeypatch):
    whole, features = scoring.score(Predictor(scored[0]), scored[1]), Stage.features

    def cramped(stage, films):
        if len(films) > 3:
            raise RuntimeError("MPS backend out of memory")
        return features(stage, films)

    monkeypatch.setattr(Stage, "features", cramped)
    assert np.allclose(scoring.score(Predictor(scored[0]), scored[1]), whole, atol=1e-4)


@needs_gpu
@pytest.mark.parametrize("statistics", ["true", "false"])
def test_captured_passes_take_the_steps_of_plain_ones(site, monkeypatch, statistics):
    words = ["device=cuda", "recipe=fedavg", "recipe.optimizer=sgd", "recipe.precision=float32", "recipe.dropout=[0,0]"]
    visit = Visit(site, *words, "recipe.batch_size=7", f"recipe.freeze_statistics={statistics}", "recipe.fedprox=1")
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    captured = visit.change()
    monkeypatch.setenv(accelerate.SWITCH, "off")
    plain = visit.change()
    assert len(replays) == 2 * 5
    for part in (visit.layout.is_parameter, ~visit.layout.is_parameter):
        assert np.linalg.norm((captured - plain)[part]) <= 0.01 * np.linalg.norm(plain[part])


@needs_gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_round_on_a_gpu_is_the_same_whether_or_not_it_captures(site, monkeypatch, recipe):
    visit = Visit(site, "device=cuda", *recipe)
    choose_device("cuda")
    release_freed_memory()
    first = visit.change()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    assert first.any() and np.array_equal(visit.change(), first)


@needs_gpu
def test_a_network_that_cannot_be_captured_trains_all_the_same(site, monkeypatch):
    visit, features = Visit(site, "device=cuda", "recipe=fedavg", "recipe.dropout=[0,0]"), Stage.features
    release_freed_memory()
    monkeypatch.setattr(Stage, "features", lambda stage, films: features(stage, films + 0 * films.max().item()))
    uncaptured = visit.change()
    monkeypatch.setenv(accelerate.SWITCH, "off")
    plain = visit.change()
    release_freed_memory()
    assert np.corrcoef(uncaptured, plain)[0, 1] > 0.99


@needs_gpu
def test_a_small_gpu_takes_its_batches_in_parts(site):
    words = ["device=cuda", "model=b0", "model.side=512", "recipe=fedavg", "recipe.batch_size=32"]
    release_freed_memory()
    torch.cuda.set_per_process_memory_fraction(2e9 / torch.cuda.mem_get_info()[1])
    try:
        assert Visit(site, *words).change().any()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
