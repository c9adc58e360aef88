"""What do half-precision weights and each compact format cost in held-out loss?

The rate is tuned once, on float32, and shared: a format should need no tuning of its own.
`--rate` skips the tuning, and `--only WORD` keeps float32 and the rows with that word.
"""

import numpy as np
import study

from paddle_opt_ext import AdamWCustom, AdamWMini

RATES = (0.001, 0.002, 0.004, 0.008, 0.016)
CONTENDERS = {
    "float32": ("float32", {}),
    "float16, float32 master": ("float16", {}),
    "bfloat16, no master": ("bfloat16", {"multi_precision": False}),
    "bfloat16, float32 master": ("bfloat16", {}),
    "split32": ("bfloat16", {"master_format": "split32"}),
    "split24": ("bfloat16", {"master_format": "split24"}),
    "stochastic": ("bfloat16", {"master_format": "stochastic"}),
    "bfloat16 moments": ("bfloat16", {"moment_format": "bfloat16"}),
    "int8 moments": ("bfloat16", {"moment_format": "int8"}),
    "bfloat16 accumulation": ("bfloat16", {}),
    "Adam-mini, int8, stochastic": (
        "bfloat16",
        {"moment_format": "int8", "master_format": "stochastic"},
    ),
}
MICRO_BATCHES = {"bfloat16 accumulation": 8}


def train(name, rate, seed, steps):
    dtype, formats = CONTENDERS[name]

    def build(model, **options):
        if name.startswith("Adam-mini"):
            return AdamWMini.from_model(model, **options, **formats)
        return AdamWCustom(**options, **formats)

    return study.train_language_model(build, rate, seed, steps, dtype, MICRO_BATCHES.get(name, 1))


def tuned_rate(arguments):
    jobs = [("float32", rate, study.TUNING_SEED, arguments.steps) for rate in RATES]
    tuning = study.run_all(train, jobs, arguments.jobs)
    return study.best_rate({job[1]: run[0][-1] for job, run in tuning.items()})


def main():
    arguments = study.arguments(__doc__, steps=600, rate=0.0, only="")
    rate, label = (arguments.rate, arguments.rate) if arguments.rate else tuned_rate(arguments)
    names = [name for name in CONTENDERS if name == "float32" or arguments.only in name]
    jobs = [(name, rate, seed, arguments.steps) for name in names for seed in study.SEEDS]
    results = study.run_all(train, jobs, arguments.jobs)

    rows, lines = [], {}
    for name in names:
        curves, sizes = zip(*(run for job, run in results.items() if job[0] == name))
        lines[name] = ([arguments.steps * fifth // 5 for fifth in range(1, 6)], np.array(curves))
        final, baseline = lines[name][1][:, -1], lines["float32"][1][:, -1]
        cost = study.mean_and_spread(100 * (final / baseline - 1), digits=2)
        rows.append([name, study.mean_and_spread(final), cost, f"{sizes[0]:.2f}"])
    header = [f"rate {label}", "held-out loss", "% above float32", "state bytes a parameter"]
    study.print_table(header, rows)
    study.plot(lines, arguments.out / "precision.png", xlabel="step")


if __name__ == "__main__":
    main()
