"""scenario: (its function in run_meshes.py, its options)"""

SCENARIOS = {
    "shards": ("dist_tensors", {}),
    "shards-caution-groups": ("dist_tensors", {"caution": True, "grouped": True}),
    "shards-composite": ("dist_tensors", {"caution": True, "backend": "composite"}),
    "shards-partial": ("dist_tensors", {"partial_sums": True}),
    "replicas-partial": ("dist_tensors", {"split": False, "partial_sums": True}),
    "data-parallel-backward": ("fused_backward", {"tensor_parallel": False}),
    "tensor-parallel-backward": ("fused_backward", {"tensor_parallel": True}),
    "stage0": ("dist_tensors", {"stage": 0, "grouped": True}),
    **{
        f"stage{n}": (
            "dist_tensors",
            {"split": False, "stage": n, "grouped": True, "caution": True},
        )
        for n in (1, 2, 3)
    },
    "stage1-bfloat16": ("dist_tensors", {"split": False, "stage": 1, "dtype": "bfloat16"}),
    "split32": ("dist_tensors", {"dtype": "bfloat16", "master_format": "split32"}),
    "split24": (
        "compact_on_shards",
        {"moment_format": "bfloat16", "master_format": "split24"},
    ),
    "stochastic": ("compact_on_shards", {"master_format": "stochastic"}),
    "compact-composite": (
        "compact_on_shards",
        {"moment_format": "bfloat16", "master_format": "split24", "backend": "composite"},
    ),
    "tracked": ("tracked", {}),
    "tracked-own-clip": ("tracked", {"own_clip": True}),
    "tracked-stage1": ("tracked", {"split": False, "stage": 1}),
    "tracked-stage1-own-clip": ("tracked", {"split": False, "stage": 1, "own_clip": True}),
    "int8-refused": ("int8_on_shards", {}),
    "pipeline": ("pipeline_meshes", {}),
    "overflow": ("overflow_on_one_rank", {}),
    "overflow-stage1-scaler": ("overflow_on_one_rank", {"stage": 1, "scaler": True}),
    "patched-object": ("patched_gradients", {"form": "object"}),
    "patched-method": ("patched_gradients", {"form": "method"}),
    "resume": ("resume_on_mesh", {"stage": 0}),
    "resume-stage1": ("resume_on_mesh", {"stage": 1}),
    "added-group": ("added_group", {}),
    "save": ("save_from_mesh", {}),
    "replicas": ("replicas_stay_identical", {}),
}

# Muon has no caution, and a collective more for each wave.
FOR_MUON = {
    "uneven": ("cut_matrices", {}),
    "uneven-composite": ("cut_matrices", {"backend": "composite"}),
    "stage3": ("cut_matrices", {"split": False, "stage": 3}),
    "stage1-bfloat16": ("cut_matrices", {"split": False, "stage": 1, "dtype": "bfloat16"}),
    "split32": ("cut_matrices", {"dtype": "bfloat16", "master_format": "split32"}),
    **{name: SCENARIOS[name] for name in ("pipeline", "overflow", "resume", "resume-stage1")},
}
