"""Which setups run on which ranks, with which optimizers, variants and faults.

The rules are those of the package's table. A variant is a row of model.VARIANTS, a
setup a class in setups.py, and a fault a function in faults.py or cut_matrices.py;
each then needs its name here.
"""

from typing import NamedTuple

from reference import RULES

OURS = tuple(name for name in RULES if name != "muon")
COUPLED = tuple(name for name in OURS if RULES[name].decay_is_coupled)
DECOUPLED = tuple(name for name in OURS if name not in COUPLED)
WITH_BLOCKS = tuple(name for name in OURS if RULES[name].has_blocks)
ELEMENTWISE = tuple(
    name for name in OURS if name not in WITH_BLOCKS and not RULES[name].has_trust_ratio
)


def plan(
    usual="groups-main_grad", *more, stock=True, muon=False, forms=("files", "flex"), rules=OURS
):
    """Each run as (rule, variant, forms of checkpoint).

    All rules take the usual variant, which clips. `more` are those with a rule in their name.
    """
    runs = [(rule, usual, forms) for rule in (*rules, *["muon"] * muon)]
    runs += [(*each.split(":"), forms) for each in more]
    # Stock's groups are clipped one by one, and do not work under every wrapper.
    plain = "main_grad" if "main_grad" in usual else "clip"
    # On a mesh, it has no state to load into before it has taken a step.
    return runs + [("stock", plain, ("files",) * ("files" in forms))] * stock


SUMS = ("mini:caution-norm", "lamb:composite", "mini:compact", "adamw:bfloat16", "adamw:split32")
SUMS += ("factored:composite", "factored:compact")
PLAIN = ("adamw:clip", "lamb:groups")


class Topology(NamedTuple):
    degrees: dict
    setups: dict
    faults: tuple = ()
    ranks: int = 2
    on_device: bool = True  # else on the CPU, over gloo


def faults(**names):
    return tuple((fault, setup) for fault, setups in names.items() for setup in setups.split())


def cut_matrices(setup):
    """The checks of cut_matrices.py that every wrapper which cuts Muon's matrices must pass."""
    names = "fused_matrices matrices_in_each_format matrices_are_iterated_once one_rank_differs"
    return dict.fromkeys(names.split(), setup)


TOPOLOGIES = {
    "no-fleet": Topology(
        {},
        {
            "DataParallel": plan("groups-main_grad", *PLAIN, muon=True, forms=("files",)),
            "DataParallelExperts": plan("groups", stock=False, forms=("files",)),
            "Stage2": plan("groups-main_grad", *PLAIN, "mini:compact", muon=True),
            "Stage3": plan("groups-main_grad", *PLAIN, *SUMS, muon=True),
            "Stage2Offload": plan(
                "float16",
                stock=False,
                forms=("files",),
                rules=COUPLED,
            ),
            "Stage3Offload": [
                *plan("clip", stock=False, muon=True, forms=("files",)),
                ("adamw", "bfloat16", ("files", "flex")),
            ],
        },
        faults(
            overflow_on_one_rank="Stage2 Stage3",
            scaler="Stage2 Stage3",
            paddles_scaler="Stage2 Stage3",
            flag_on_one_rank="Stage2",
            late_gradient="Stage2",
            clip_is_fused="Stage2 Stage3",
            other_ranks_file="Stage2 Stage3",
            only_own_state="Stage2",
            frozen_and_replaced_weights="Stage2 Stage3",
            adamw_into_mini="Stage3",
            the_whole_queries_of_0_2_0_stay_whole="Stage3",
            checkpoints_without_the_wrappers_masters="Stage3Offload",
            offload_refuses="Stage2Offload",
            subclass_hooks="Stage3",
            **cut_matrices("Stage3"),
            scratch_is_bounded_by_a_wave="Stage3",
            unknown_stand_ins="DataParallel",
            bfloat16_gradients="DataParallel DataParallelExperts",
            bfloat16_gradients_are_refused="Stage2",
            step_in_backward_is_refused="DataParallel",
            replicas_beside_an_idle_expert="DataParallel",
        ),
    ),
    "meshes": Topology(
        {},
        {
            "Parallelize": plan(
                "groups",
                "mini:caution-norm",
                *(f"{rule}:main_grad" for rule in OURS),
                muon=True,
                forms=("flex",),
            ),
            "FullyShardOnMesh": plan("clip", stock=False, forms=("flex",), rules=("adam", "lamb")),
            "ParallelizeStage1": plan("groups", "mini:main_grad", muon=True, forms=("flex",)),
        },
        faults(overflow_on_one_rank="Parallelize"),
        on_device=False,
    ),
    "sharding": Topology(
        {"sharding_degree": 2},
        {
            "Fleet": plan("groups-main_grad", *PLAIN, "muon:compact", muon=True),
            "V1Fusion": plan(
                "main_grad",
                "adamw:bfloat16",
                stock=False,
                forms=("files",),
                rules=ELEMENTWISE,
            ),
            "V1Overlap": plan("clip", stock=False, forms=("files",), rules=WITH_BLOCKS),
            "V2": plan(
                "groups-main_grad",
                *SUMS,
                *PLAIN,
                "adamw:amsgrad",
                "adamw:bfloat16_grads",
                "adamw:offload",
                "muon:compact",
                "muon:norm",
                muon=True,
            ),
            "FullyShard": plan("groups-main_grad", "adamw:bfloat16", "mini:compact", muon=True),
            "V2Overlap": plan("main_grad", "adamw:clip", forms=("files",), rules=WITH_BLOCKS),
            "V2Releasing": plan(
                "groups-main_grad", "adamw:clip", forms=("files",), rules=("lamb",)
            ),
        },
        faults(
            overflow_on_one_rank="Fleet V2",
            fully_shard_skips_together="FullyShard",
            fully_shard_under_the_launcher="FullyShard",
            fully_shard_needs_its_optimizer="FullyShard",
            fused_fully_shard_is_refused="FullyShard",
            offloading_follows_the_buffer_size="V2",
            scaler="Fleet V2 FullyShard",
            clip_is_fused="Fleet V2 Stage2",
            other_ranks_file="Fleet V2",
            only_own_state="Fleet",
            frozen_and_replaced_weights="Fleet V2",
            plan_and_weights_after_a_flex_load="V2",
            released_storage="V2",
            fusion_refuses="V1Fusion",
            adamw_into_mini="V2",
            flex_adamw_into_mini="V2",
            the_whole_queries_of_0_2_0_stay_whole="V2",
            subclass_hooks="V2",
            **cut_matrices("V2"),
            flex_to_and_from_stock="V2",
            stock_keys_carry_any_state="V2",
            flex_with_other_moments="V2",
            cleared_behind_the_wrapper="V2",
            offloaded_state_stays_on_the_host="V2 Fleet",
            bfloat16_gradients="Fleet V1Overlap V2 V2Overlap V2Releasing",
            bfloat16_gradients_save_bytes="V2",
            bfloat16_gradients_are_refused="V1Fusion",
            step_in_backward_is_refused="V2",
        ),
    ),
    "tensor": Topology(
        {"mp_degree": 2},
        {
            "TensorParallel": plan(
                "groups-main_grad", *SUMS, "adamw:offload", "muon:norm", muon=True
            )
        },
        faults(
            overflow_on_one_rank="TensorParallel",
            clip_is_fused="TensorParallel",
            other_ranks_file="TensorParallel",
            adamw_into_mini="TensorParallel",
            bfloat16_gradients="TensorParallel",
            **cut_matrices("TensorParallel"),
            a_split_function_gets_the_whole="TensorParallel",
            each_qkv_update_mode_splits_the_whole="TensorParallel",
            cut_matrices_are_refused="TensorParallel",
        ),
    ),
    "pipeline": Topology(
        {"pp_degree": 2},
        {"Pipeline": plan("groups-main_grad", "adamw:compact", muon=True)},
        faults(
            overflow_on_one_rank="Pipeline",
            clip_is_fused="Pipeline",
            bfloat16_gradients="Pipeline",
            replicas_on_two_stages="Pipeline",
        ),
    ),
    "sharding-pipeline": Topology(
        {"sharding_degree": 2, "pp_degree": 2},
        {
            "V2Pipeline": plan(muon=True),
            "V2PipelineOverlap": plan(
                "main_grad", stock=False, forms=("files",), rules=WITH_BLOCKS
            ),
        },
        faults(bfloat16_gradients="V2Pipeline", bfloat16_gradients_are_refused="V2PipelineOverlap"),
        ranks=4,
    ),
    "sharding-tensor": Topology(
        {"sharding_degree": 2, "mp_degree": 2},
        {"V2TensorParallel": plan(muon=True)},
        faults(
            clip_is_fused="V2TensorParallel",
            bfloat16_gradients="V2TensorParallel",
            **cut_matrices("V2TensorParallel"),
            frozen_matrices_stay_out="V2TensorParallel",
        ),
        ranks=4,
    ),
    "experts": Topology(
        {"sharding_degree": 4},
        {"V2Experts": plan(rules=DECOUPLED, muon=True)},
        faults(bfloat16_gradients="V2Experts"),
        ranks=4,
    ),
    "data": Topology(
        {"dp_degree": 2},
        {"Fleet": plan("groups-main_grad", *PLAIN, muon=True, forms=("files",))},
        faults(bfloat16_gradients="Fleet"),
    ),
}


def runs_of(topology):
    """Each as (setup, rule, variant, forms of checkpoint)."""
    return [(name, *run) for name, runs in TOPOLOGIES[topology].setups.items() for run in runs]
