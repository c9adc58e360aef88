"""Which setups run on which ranks, with which optimizers, variants and faults."""

from typing import NamedTuple

OURS = ("adamw", "mini", "lamb", "adam", "momentum")
USUAL = ("clip", "groups", "main_grad")
ALL = (*USUAL, "groups-main_grad", "caution-norm", "composite", "bfloat16", "compact")
BOTH = ("files", "flex")


class Plan(NamedTuple):
    variants: tuple = ALL
    stock: tuple = ("clip", "main_grad")  # the variants that stock AdamW can take
    forms: tuple = BOTH
    rules: tuple = OURS


class Topology(NamedTuple):
    degrees: dict
    setups: dict
    faults: tuple = ()
    ranks: int = 2


def faults(**names):
    return tuple((fault, setup) for fault, setups in names.items() for setup in setups.split())


TOPOLOGIES = {
    "no-fleet": Topology(
        {},
        {
            "DataParallel": Plan(("clip", "groups"), ("clip", "groups")),
            "DataParallelExperts": Plan(("clip",), ()),
            "Stage2": Plan(),
            "Stage3": Plan(),
        },
        faults(
            overflow_on_one_rank="Stage2 Stage3",
            scaler="Stage2 Stage3",
            paddles_scaler="Stage2 Stage3",
            flag_on_one_rank="Stage2",
            clip_is_fused="Stage2 Stage3",
            other_ranks_file="Stage2 Stage3",
            only_own_state="Stage2",
            adamw_into_mini="Stage3",
            unknown_stand_ins="DataParallel",
        ),
    ),
    "mesh": Topology(
        {},
        {
            "Parallelize": Plan(("clip", "groups", "caution-norm"), ("clip",), ("flex",)),
            "ParallelizeStage1": Plan(("clip", "groups"), ("clip",), ("flex",)),
        },
        faults(overflow_on_one_rank="Parallelize"),
    ),
    "data": Topology({"dp_degree": 2}, {"Fleet": Plan(("clip", "groups"), ("clip",))}),
    "sharding": Topology(
        {"sharding_degree": 2},
        {
            "Fleet": Plan(),
            "V1Fusion": Plan(("clip", "main_grad"), (), ("files",), ("adamw", "adam", "momentum")),
            "V1Overlap": Plan(("clip",), ()),
            "V2": Plan(ALL[2:], ("main_grad",)),
            "V2Releasing": Plan(USUAL),
            "Stage2": Plan(USUAL),
        },
        faults(
            overflow_on_one_rank="Fleet V2",
            scaler="Fleet V2",
            clip_is_fused="Fleet V2 Stage2",
            other_ranks_file="Fleet V2",
            only_own_state="Fleet",
            released_storage="V2",
            fusion_refuses="V1Fusion",
            adamw_into_mini="V2",
        ),
    ),
    "tensor": Topology(
        {"mp_degree": 2},
        {"TensorParallel": Plan()},
        faults(
            overflow_on_one_rank="TensorParallel",
            clip_is_fused="TensorParallel",
            other_ranks_file="TensorParallel",
            adamw_into_mini="TensorParallel",
        ),
    ),
    "pipeline": Topology(
        {"pp_degree": 2},
        {"Pipeline": Plan((*USUAL, "compact"))},
        faults(overflow_on_one_rank="Pipeline", clip_is_fused="Pipeline"),
    ),
    "sharding-tensor": Topology(
        {"sharding_degree": 2, "mp_degree": 2},
        {"V2TensorParallel": Plan(("groups-main_grad", "caution-norm", "compact"), ("main_grad",))},
        faults(clip_is_fused="V2TensorParallel"),
        ranks=4,
    ),
    "sharding-pipeline": Topology(
        {"sharding_degree": 2, "pp_degree": 2},
        {
            "V2Pipeline": Plan(("groups-main_grad", "compact"), ("main_grad",), rules=OURS[:3]),
            "V2PipelineOverlap": Plan(("main_grad",), ("main_grad",), ("files",), OURS[:3]),
        },
        ranks=4,
    ),
    "experts": Topology(
        {"sharding_degree": 4},
        {"V2Experts": Plan(("groups-main_grad", "caution-norm"), ("main_grad",))},
        ranks=4,
    ),
}


def runs_of(topology):
    """Each as (setup, rule, variant, forms of checkpoint)."""
    runs = []
    for name, plan in TOPOLOGIES[topology].setups.items():
        # Adam and Momentum have nothing of their own in the later variants.
        pairs = [(r, v) for r in plan.rules for v in plan.variants if r in OURS[:3] or v in ALL[:4]]
        runs += [(name, rule, variant, plan.forms) for rule, variant in pairs]
        runs += [(name, "stock", variant, plan.forms[:1]) for variant in plan.stock]
    return runs
