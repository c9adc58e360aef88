"""Things that have gone wrong under a wrapper. Each function runs on every rank, and asserts."""

import contextlib
import gc
import json
import types
from unittest import mock

import model as m
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import second_device
from helpers import state_bytes
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import dygraph_sharding_optimizer
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_utils import GroupShardedScaler
from paddle.distributed.fsdp.fully_shard import fully_shard

from paddle_opt_ext import AdamWCustom, GradScaler, Lamb, OptimizerLogger, install, step_in_backward
from paddle_opt_ext.distributed.wrappers import Stage3
from paddle_opt_ext.optimizers.base import own_core
from paddle_opt_ext.rules.layers import LayerInfo

RANK = dist.get_rank()
PLAIN, MAIN_GRAD, BFLOAT16 = (m.VARIANTS[name] for name in ("clip", "main_grad", "bfloat16"))


def assert_same(found, expected, atol=0.0):
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], rtol=0, atol=atol, err_msg=key)


def trained(setup, steps, rule="adamw", variant=PLAIN, **options):
    run = setup(rule, variant, **options)
    for step in steps:
        run.step(step)
    return run


def make_scaler(cls):
    paddle.amp.grad_scaler.amp_global_state().amp_dtype = "float16"  # as auto_cast leaves it
    return cls(init_loss_scaling=1024.0, decr_every_n_nan_or_inf=1)


def poison_after_reduction(run, key):
    """An inf in rank 1's gradient for that parameter, as the optimizer is about to read it."""
    inventory = own_core(run.inner).inventory
    to_update = inventory.adapter.to_update

    def poisoning(params, grads):
        params, grads = to_update(params, grads)
        rows = [(inventory.find(p), g) for p, g in zip(params, grads) if g is not None]
        rows = [(s, g) for s, g in rows if s.piece.held and (s.piece.slice or [True])[0]]
        own = [grad for slot, grad in rows if key in slot.structured_name]
        if RANK == 1:
            grad = own[0]._local_value() if own[0].is_dist() else own[0]
            grad.detach().flatten()[0] = np.inf
        return params, grads

    return mock.patch.object(inventory.adapter, "to_update", poisoning)


def overflow_on_one_rank(setup, folder):
    """Stage 3 has the biases as replicas, and so has tensor parallelism that of `down`."""
    meshes = "Parallelize" in setup.__name__
    for key in ("weight", "bias" if "Tensor" not in setup.__name__ else "down.bias"):
        for variant in (PLAIN,) if meshes else (PLAIN, MAIN_GRAD):
            run = trained(setup, [0], variant=variant, skip_nonfinite=True)
            with poison_after_reduction(run, key):
                run.step(1)
            assert run.inner.last_step.skipped
            run.step(2)
            assert_same(run.weights(), trained(setup, [0, 2], variant=variant).weights())


def scaler(setup, folder):
    """Ours, with and without unscale_, and Paddle's, which looks at this rank alone."""
    expected = trained(setup, [0, 3], variant=MAIN_GRAD).weights()
    kinds = [(GradScaler, PLAIN, False), (GradScaler, MAIN_GRAD, False)]
    kinds += [(GradScaler, PLAIN, True), (GradScaler, MAIN_GRAD, True)]
    for cls, variant, unscales in kinds:
        if setup.needs_main_grad and not variant.main_grad:
            continue
        run, scaler = setup("adamw", variant), make_scaler(cls)
        for step in range(4):
            factor = np.inf if step in (1, 2) and step - 1 == RANK else 1.0
            run.backward(step, lambda loss: scaler.scale(loss) * factor)  # noqa: B023
            if unscales:
                scaler.unscale_(run.optimizer)
            scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.clear_grad()
        assert scaler._scale.item() == 256, (variant, unscales)
        assert_same(run.weights(), expected, atol=1e-6)


def paddles_scaler(setup, folder):
    run = setup("adamw", PLAIN)
    scaler = GroupShardedScaler(make_scaler(paddle.amp.GradScaler))
    for step in range(2):
        run.backward(step, scaler.scale)
        scaler.step(run.optimizer)
        scaler.update()
        run.optimizer.clear_grad()
    assert_same(run.weights(), trained(setup, range(2)).weights(), atol=1e-6)


def flag_on_one_rank(setup, folder):
    run = trained(setup, [0])
    run.optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([RANK == 1]))
    run.step(1)
    assert_same(run.weights(), trained(setup, [0]).weights())


def late_gradient(setup, folder):
    """Its owner alone must then make state, and the ranks still vote once on Paddle's flag."""

    def weights(steps, overflow_at=None):
        run = setup("adamw", PLAIN)
        inventory = own_core(run.inner).inventory
        for step in steps:
            run.backward(step)
            params = [s.param for s in inventory.registry.slots if s.structured_name == "up.weight"]
            params[0].stop_gradient = step < 2
            if overflow_at is not None:
                flag = paddle.to_tensor([step == overflow_at and RANK == 1])
                run.optimizer._set_auxiliary_var("found_inf", flag)
            run.optimizer.step()
            params[0].stop_gradient = False
            run.optimizer.clear_grad()
        return run.weights()

    assert_same(weights(range(5), overflow_at=3), weights([0, 1, 2, 4]))


def clip_is_fused(setup, folder):
    """The wrapper's clip is never called, there are few collectives, and a hook sees the norm."""
    run, seen = trained(setup, [0], "lamb", caution=True), []
    clip = run.inner._grad_clip
    assert type(clip) is not paddle.nn.ClipGradByGlobalNorm
    with (
        mock.patch.object(type(clip), "_dygraph_clip", side_effect=AssertionError),
        mock.patch("paddle_opt_ext.distributed.exchange.dist", wraps=dist) as ours,
    ):
        run.step(1)
    assert 1 <= ours.all_reduce.call_count <= 3 * dist.get_world_size() // 2
    if original := getattr(clip, "_global_norm", None):

        def hook(_, *sums):  # as PaddleFormers' Trainer has it
            original(*sums)
            seen.append(sum(sums).sqrt().item())

        clip._global_norm = types.MethodType(hook, clip)
        run.step(2)
        assert seen == [pytest.approx(run.inner.last_step.grad_norm, rel=1e-6)]


def other_ranks_file(setup, folder):
    run = trained(setup, [0])
    paddle.save(run.optimizer.state_dict(), str(folder / f"{RANK}.pdopt"))
    dist.barrier()
    with pytest.raises(
        ValueError, match=r"another rank's|no entry for|expected shape|of that name"
    ):
        run.optimizer.set_state_dict(paddle.load(str(folder / f"{1 - RANK}.pdopt")))


def only_own_state(setup, folder):
    run, counts = setup("adamw", PLAIN), []
    dist.all_gather_object(counts, sum("moment1" in key for key in run.optimizer.state_dict()))
    assert sum(counts) == len(m.named(run.model)) and min(counts) > 0


def frozen_and_replaced_weights(setup, folder):
    """Some weights never had a master, one keeps its state, and one's master has gone stale."""
    listed = () if setup.__name__ == "V2" else ("embed.weight", "up.bias")  # V2 takes no frozen one

    class Partly(setup):
        def build(self):
            model = super().build()
            model.unlisted = paddle.nn.Linear(20, 20, bias_attr=False).to(dtype="bfloat16")
            model.unlisted.weight.set_value(paddle.full([20, 20], 0.5, "bfloat16"))
            for param in (model.unlisted.weight, *(m.named(model)[key] for key in listed)):
                param.stop_gradient = True
            return model

    run = trained(Partly, range(2), variant=BFLOAT16)
    before = run.float32_weights()
    run.model.down.weight.stop_gradient = True
    assert run.optimizer.memory_summary(planned=True) == state_bytes(run.inner.memory_summary())
    assert_same(run.float32_weights(), before)
    start = m.weights(m.Model().to(dtype="bfloat16"))
    assert_same(before, {key: start[key] for key in listed})
    unlisted = run.optimizer.float32_weights(run.model)["unlisted.weight"]
    np.testing.assert_array_equal(unlisted.numpy(), np.full([20, 20], 0.5, "float32"), strict=True)
    zeros = np.full([36], -0.0, "float32")
    run.model.norm.weight.set_value(paddle.to_tensor(zeros).astype("bfloat16"))
    assert run.float32_weights()["norm.weight"].tobytes() == zeros.tobytes()


def plan_and_weights_after_a_flex_load(setup, folder):
    run = trained(setup, range(2), variant=m.VARIANTS["split32"])
    save_flex(run, folder / "flex")
    expected = run.float32_weights()
    for asks_for_weights in (False, True):
        resumed = setup("adamw", m.VARIANTS["compact"])
        load_flex(resumed, folder / "flex", run.weights(), saved_at=folder / "flex")
        if asks_for_weights:
            assert_same(resumed.float32_weights(), expected)
        plan = resumed.optimizer.memory_summary(planned=True)
        resumed.step(2)
        assert plan == state_bytes(resumed.optimizer.memory_summary())


def released_storage(setup, folder):
    class Colored(setup):
        def build(self):
            model = super().build()
            model.up.weight.color = model.down.weight.color = {"color": "fp8"}
            return model

    run = Colored("lamb", BFLOAT16)
    for step in range(3):
        run.backward(step)
        run.optimizer.clear_param_storage("fp8")
        assert sum("master" in key for key in run.optimizer.state_dict()) > 1
        run.optimizer.step()
        run.optimizer.clear_grad()
    assert_same(run.weights(), trained(Colored, range(3), "lamb", BFLOAT16).weights())
    with pytest.raises(ValueError, match="released before each step"):
        Colored("adamw", m.VARIANTS["compact"]).optimizer.clear_param_storage("fp8")


def fusion_refuses(setup, folder):
    for rule, options, cause in [
        ("adamw", {"lr_ratio": lambda param: 0.5}, "lr_ratio cannot work"),
        ("lamb", {}, "trust ratio cannot work"),
        ("mini", {}, "blocks cannot work"),
    ]:
        with pytest.raises(ValueError, match=cause):
            trained(setup, [0], rule, **options)

    run, logger = trained(setup, [0]), OptimizerLogger(log_freq=1)
    (model := paddle.Model(run.model)).prepare(run.optimizer)
    logger.set_model(model)
    logger.on_train_begin()
    logger.on_train_batch_begin(0)
    run.step(0)
    logger.on_train_batch_end(0)
    assert logger.history[0]["grad_norm"] > 0 and logger.history[0]["highest_ratio"] is None
    run.optimizer.track_norms = True
    with pytest.raises(ValueError, match="track_norms cannot work on a fused buffer"):
        run.step(1)

    class ByModelsNames(setup):
        def wrap(self):
            self.inner._apply_decay_param_fun = lambda name: "bias" not in name
            super().wrap()

    with pytest.raises(ValueError, match="tensor fusion shows it only Paddle's generated"):
        trained(ByModelsNames, [0])
    with pytest.raises(ValueError, match="groups, rates and regularizers are lost"):
        trained(setup, [0], variant=m.VARIANTS["groups"])


def offload_refuses(setup, folder):
    for rule, cause in [
        ("adamw", "apply_decay_param_fun cannot work"),
        ("lamb", "trust ratio cannot work"),
        ("mini", "cannot work"),
        ("muon", "cannot work"),
    ]:
        with pytest.raises(ValueError, match=cause):
            trained(setup, [0], rule, m.VARIANTS["float16"])


def checkpoints_without_the_wrappers_masters(setup, folder):
    """Up to version 0.3.0 none had them. The wrapper's own, made from the weights, then stay."""
    run = trained(setup, range(2), variant=BFLOAT16)
    with mock.patch.object(Stage3, "kept_master", return_value=None):
        state = run.optimizer.state_dict()
        save_flex(run, folder / "flex")
    dist.barrier()
    weights, resumed = run.weights(), []
    for form in ("files", "flex"):
        twin = setup("adamw", BFLOAT16, weights)
        if form == "files":
            twin.optimizer.set_state_dict(state)
        else:
            entries = twin.optimizer.sharded_state_dict(
                m.sharded(twin.model), saved_at=folder / "flex"
            )
            dist.load_state_dict(entries, str(folder / "flex"))
        twin.step(2)
        resumed.append(twin.weights())
    run.step(2)
    assert_same(*resumed)
    assert_same(resumed[0], run.weights(), atol=2**-7)


def adamw_into_mini(setup, folder):
    """Each block's mean spans the ranks, so a second load of the export changes nothing."""
    for rule in ("mini", "factored"):
        run, twin = setup(rule, PLAIN), trained(setup, [0, 1], rule)
        run.optimizer.set_state_dict(twin.inner.export_float32_state())
        for key, expected in twin.inner.state_dict().items():
            if "moment" in key:
                np.testing.assert_allclose(run.inner.state_dict()[key], expected, rtol=1e-6)


def flex_adamw_into_mini(setup, folder):
    saved = trained(setup, range(2), variant=MAIN_GRAD, moment_format="bfloat16")
    save_flex(saved, folder / "flex")
    run, twin = setup("mini", MAIN_GRAD), setup("mini", MAIN_GRAD)
    load_flex(run, folder / "flex", saved.weights(), saved_at=folder / "flex")
    twin.optimizer.set_state_dict(saved.inner.export_float32_state())
    found = run.inner.export_float32_state()
    for key, expected in twin.inner.export_float32_state().items():
        np.testing.assert_allclose(found[key], expected, rtol=1e-6, err_msg=key)


def the_whole_queries_of_0_2_0_stay_whole(setup, folder):
    """That release did not take an attention's output gates out of its queries."""

    def gated(weights=None):
        run = setup("muon", PLAIN, weights)
        inventory = own_core(run.inner).inventory
        layer = LayerInfo(n_heads=3, head_dim=6, gates_by_head=True)
        inventory.router.layers[run.model.q_proj.weight.name] = tuple(layer)
        inventory.set_kept_layouts({})
        return run

    its_head = {"muon_param_info_map": {"out.weight": types.SimpleNamespace(use_muon=True)}}
    expected = trained(setup, range(3), "muon", **its_head).weights()
    run = trained(setup, [0], "muon", **its_head)
    state = run.optimizer.state_dict()
    for key in [key for key in state if key.endswith("_record_0")]:
        record = json.loads(state[key].numpy().tobytes()) | {"version": 2}
        state[key] = np.frombuffer(json.dumps(record).encode(), "uint8")
    for step in (1, 2):  # and so does the checkpoint after it
        run.evaluate()
        run = gated(run.weights())
        with pytest.warns(UserWarning, match="keep the routing"):
            run.optimizer.set_state_dict(state)
        run.step(step)
        state = run.optimizer.state_dict()
    assert_same(run.weights(), expected, atol=1e-6)


def subclass_hooks(setup, folder):
    class Hooked(AdamWCustom):
        def _append_optimize_op(self, block, pair):
            self._learning_rate *= 2
            super()._append_optimize_op(block, pair)
            self._learning_rate /= 2

    with mock.patch.dict(m.OPTIMIZERS, adamw=Hooked):
        hooked = trained(setup, range(2), variant=MAIN_GRAD, skip_nonfinite=True)
    expected = trained(setup, range(2), variant=MAIN_GRAD, lr_ratio=lambda param: 2)
    found, wanted = (run.step_and_track(m.STEPS - 1) for run in (hooked, expected))
    np.testing.assert_allclose([found[key] for key in wanted], [*wanted.values()], rtol=1e-4)
    assert_same(hooked.weights(), expected.weights(), atol=1e-6)


def save_flex(run, path, **options):
    dist.save_state_dict(
        run.optimizer.sharded_state_dict(m.sharded(run.model), **options), str(path)
    )


def load_flex(run, path, weights, offload=False, unique_id=None, **options):
    state = run.optimizer.sharded_state_dict(m.sharded(run.model), **options)
    dist.load_state_dict(state, str(path), offload=offload, unique_id=unique_id)
    for key, param in m.named(run.model).items():
        param.detach().copy_(paddle.to_tensor(weights[key], "float32").astype(param.dtype), True)


def flex_to_and_from_stock(setup, folder):
    expected = trained(setup, range(3), "stock", MAIN_GRAD).weights()
    keys = {"stock": {}, "adamw": {"stock_keys": True}}
    for saver, loader in [("stock", "adamw"), ("adamw", "stock")]:
        run = trained(setup, range(2), saver, MAIN_GRAD)
        save_flex(run, folder / saver, **keys[saver])
        weights, run = run.weights(), trained(setup, [0], loader, MAIN_GRAD)
        load_flex(run, folder / saver, weights, **keys[loader])
        run.step(2)
        assert_same(run.weights(), expected, atol=1e-6)


def stock_keys_carry_any_state(setup, folder):
    """Ours saves, stock loads that and saves it again, and ours goes on as if unbroken."""
    compact = m.Variant({"moment_format": "int8"}, main_grad=True)
    for rule, variant in [("mini", MAIN_GRAD), ("factored", MAIN_GRAD), ("adamw", compact)]:
        run = trained(setup, range(2), rule, variant)
        weights = run.weights()
        save_flex(run, folder / f"{rule}-ours", stock_keys=True)
        run.step(2)
        expected = run.weights()

        stock = trained(setup, [0], "stock", MAIN_GRAD)
        load_flex(stock, folder / f"{rule}-ours", weights)
        save_flex(stock, folder / f"{rule}-stock")

        run = setup(rule, variant)
        load_flex(run, folder / f"{rule}-stock", weights, saved_at=folder / f"{rule}-stock")
        run.step(2)
        assert_same(run.weights(), expected, atol=1e-6)


def flex_with_other_moments(setup, folder):
    """Both have the same keys, and Paddle would take the bits of one dtype for the other."""
    for saved, loaded in [("bfloat16", "float32"), ("float32", "bfloat16")]:
        run = trained(setup, range(2), variant=MAIN_GRAD, moment_format=saved)
        entries = run.optimizer.sharded_state_dict(m.sharded(run.model))
        dist.save_state_dict(entries, str(folder / saved), unique_id=1)  # which is then resharded
        twin = setup("adamw", MAIN_GRAD, moment_format=loaded)
        load_flex(twin, folder / saved, run.weights(), unique_id=1)
        found = twin.inner.export_float32_state()
        for key, expected in run.inner.export_float32_state().items():
            np.testing.assert_allclose(found[key], expected, rtol=2**-8, err_msg=key)


def cleared_behind_the_wrapper(setup, folder):
    """Without main_grad, these leave the next gradients outside of V2's buffers."""
    expected = trained(setup, range(3), variant=MAIN_GRAD).weights()
    for set_to_zero in (True, False):
        run = setup("adamw", PLAIN)
        for step in range(3):
            run.backward(step)
            run.optimizer.step()
            run.model.clear_gradients(set_to_zero)
        assert_same(run.weights(), expected, atol=1e-6)


def offloaded_state_stays_on_the_host(setup, folder):
    """A flex save and a resume need room on the device for a few tensors, not for the state."""

    class Deep(setup):
        def build(self):
            model = super().build()
            model.unused = paddle.nn.LayerList([m.linear(f"unused{n}", 90, 70) for n in range(49)])
            return model

    for stock_keys in (False, True):
        options = {"variant": m.VARIANTS["offload"], "moment_format": "bfloat16"}
        run, resumed = trained(Deep, [0], **options), Deep("adamw", **options)
        weights, path = run.weights(), folder / str(stock_keys)
        run.optimizer.state_dict()  # which gives the unused parameters their state
        state_bytes = run.inner.memory_summary()["total"]
        with device_growth() as growth:
            save_flex(run, path, stock_keys=stock_keys)
            load_flex(resumed, path, weights, offload=True, saved_at=path)
            found = resumed.optimizer.state_dict()
        assert growth[0] < state_bytes / 4, (growth, state_bytes)
        masters = found["master_weights"].values()
        moments = [tensor for key, tensor in found.items() if "moment" in key]
        assert moments and all(tensor.place.is_cpu_place() for tensor in (*masters, *moments))
        run.step(1)
        resumed.step(1)
        assert_same(resumed.weights(), run.weights())


@contextlib.contextmanager
def device_growth():
    """Yields a list that gets the most bytes allocated in the block. Only rank 0 can tell."""
    growth = [0]
    if RANK == 0:
        paddle.device.reset_max_memory_allocated()
        before = paddle.device.memory_allocated()
    yield growth
    if RANK == 0:
        growth[0] = paddle.device.max_memory_allocated() - before


def offloading_follows_the_buffer_size(setup, folder):
    """V2 marks the slices of its first buffers for offloading, until they fill that size."""

    class TwoBuffers(setup):
        def build(self):
            model = super().build()
            model.up.weight.color = {"color": "second"}
            return model

    class Limited(TwoBuffers):
        def wrap(self):
            configs = fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"]
            self.sharding = {**self.sharding, "offload_opt_buffer_size": 1}
            with mock.patch.object(dygraph_sharding_optimizer, "get_group_size", lambda *_: [1]):
                super().wrap()  # as if each buffer had a gigabyte of state
            assert configs.offload_opt_buffer_size == 1

    run = trained(Limited, range(2), variant=m.VARIANTS["offload"])
    masters = run.inner.state_dict()["master_weights"]
    on_device = [name for name, master in masters.items() if not master.place.is_cpu_place()]
    assert on_device == [run.model.up.weight.name] and len(masters) > 1
    assert_same(run.weights(), trained(TwoBuffers, range(2), variant=BFLOAT16).weights())


def fully_shard_skips_together(setup, folder):
    run = trained(setup, [0], variant=MAIN_GRAD, skip_nonfinite=True)
    with poison_after_reduction(run, "weight"):
        run.step(1)
    assert run.inner.last_step.skipped
    run.step(2)
    assert_same(run.weights(), trained(setup, [0, 2], variant=MAIN_GRAD).weights())


def fully_shard_under_the_launcher(setup, folder):
    with install(), mock.patch.dict(m.OPTIMIZERS, stock=paddle.optimizer.AdamW):
        run = trained(setup, range(3), "stock", MAIN_GRAD)
    assert own_core(run.inner).engine.steps == 3
    assert_same(run.weights(), trained(setup, range(3), "stock", MAIN_GRAD).weights(), atol=1e-6)


def fully_shard_needs_its_optimizer(setup, folder):
    """Without it, Paddle's own optimizers step only the small parameters, and say nothing."""
    run = setup("adamw", PLAIN)
    before = run.weights()
    with pytest.raises(ValueError, match="only through MixPrecisionOptimizer"):
        run.step(0)
    assert_same(run.weights(), before)


def fused_fully_shard_is_refused(setup, folder):
    """Paddle 3.3 has that form on a mesh. The device can set it up, but cannot run it."""
    from paddle.distributed.auto_parallel import fully_shard_fusion

    flags = paddle.base.framework.global_var
    with (
        mock.patch.object(fully_shard_fusion, "_g_fsdp_context", None),
        mock.patch.object(flags, "_in_auto_parallel_", True, create=True),
    ):
        model = paddle.nn.Linear(4, 4)
        earlier = AdamWCustom(parameters=model.parameters())
        mesh = dist.ProcessMesh([0, 1], dim_names=["dp"])
        with mock.patch.object(dist.auto_parallel, "get_mesh", lambda: mesh):
            fully_shard(model, mesh=mesh)
        for optimizer in (earlier, AdamWCustom(parameters=model.parameters())):
            for call in (optimizer.step, optimizer.state_dict):
                with pytest.raises(ValueError, match="this fully_shard steps fused buffers"):
                    call()
        with pytest.warns(UserWarning, match="stock Paddle: this fully_shard"), install():
            paddle.optimizer.AdamW(parameters=model.parameters())


def unknown_stand_ins(setup, folder):
    param = paddle.create_parameter([4, 4], "float32")
    optimizer, stand_in = Lamb(parameters=[param]), paddle.zeros([8])
    stand_in.name, stand_in.stop_gradient = param.name, False
    with pytest.raises(ValueError, match="an unknown wrapper"):
        optimizer.apply_gradients([(stand_in, paddle.ones([8]))])

    run = setup("adamw", BFLOAT16)  # and one that leaves each rank a part of the parameters
    run.inner._parameter_list = run.inner._param_groups = run.model.parameters()[RANK::2]
    assert "where an unknown wrapper has put it" in run.float32_weights()


def with_grad_format(setup, grad_format, **options):
    """Builds the run as a script for stock Paddle would, with a `main_grad`, under `install`."""
    with (
        install(grad_format=grad_format, **options),
        mock.patch.dict(m.OPTIMIZERS, stock=paddle.optimizer.AdamW),
    ):
        return setup("stock", BFLOAT16)


def bfloat16_gradients(setup, folder):
    """Two micro-batches a step, with a clip, and a norm whose weight stays float32."""

    class Mixed(setup):
        sharding = {**getattr(setup, "sharding", {}), "accumulate_steps": 2}  # noqa: RUF012

        def use_main_grad(self):
            for layer in self.model.sublayers():
                if isinstance(layer, paddle.nn.LayerNorm):
                    layer.to(dtype="float32")
            super().use_main_grad()

        def backward(self, step):
            super().backward(step + 100)
            super().backward(step)

    runs, norms = [], []
    for grad_format in ("float32", "bfloat16"):
        runs.append(run := with_grad_format(Mixed, grad_format, skip_nonfinite=True))
        for step in range(3):
            run.step(step)
            norms.append(run.inner.last_step.grad_norm)
    assert norms[3:] == pytest.approx(norms[:3], rel=0.01)
    assert_same(runs[1].weights(), runs[0].weights(), atol=2**-7)
    for param in runs[1].model.parameters():
        assert not hasattr(param, "main_grad")
        assert param.grad is None or param.grad.dtype == param.dtype


def bfloat16_gradients_save_bytes(setup, folder):
    class Wide(setup):
        def build(self):
            return paddle.nn.LayerList([m.linear(f"wide{n}", 256, 256) for n in range(8)])

        def backward(self, step):
            x = paddle.ones([2, 256])
            for layer in self.model:
                x = layer(x)
            x.square().mean().backward()

    runs, held, sent = [], {}, {}  # no run is freed while the next is measured
    for grad_format in ("float32", "bfloat16"):
        gc.collect()
        before = paddle.device.memory_allocated() if RANK == 0 else 0
        run = with_grad_format(Wide, grad_format, moment_format="int8", master_format="stochastic")
        for step in range(3):
            sent[grad_format] = run.step(step, second_device.counting).bytes_sent
        summary = run.inner.memory_summary()
        count = summary["weights"] / 2
        held[grad_format] = summary["grand_total"] / count
        if RANK == 0:  # only it can tell
            by_paddle = (paddle.device.memory_allocated() - before) / count
            assert held[grad_format] == pytest.approx(by_paddle, abs=0.1)
            held[grad_format] = by_paddle
        runs.append(run)
    print("bytes a parameter:", held, "bytes sent:", sent)
    assert held["bfloat16"] <= 5.2 and held["float32"] >= 7.0
    assert sent["bfloat16"] <= 0.7 * sent["float32"]


def bfloat16_gradients_are_refused(setup, folder):
    run = with_grad_format(setup, "bfloat16")
    with pytest.raises(ValueError, match="grad_format='bfloat16' has not been tested with"):
        run.inner.step()
    assert run.inner.last_step is None


def step_in_backward_is_refused(setup, folder):
    run = setup("adamw", PLAIN, grad_clip=None)
    name = {"DataParallel": "DataParallel", "V2": "DygraphShardingOptimizerV2"}[setup.__name__]
    with (
        pytest.raises(ValueError, match=f"does not work with {name}"),
        step_in_backward(run.optimizer),
    ):
        pytest.fail("the block was entered")
