"""What loss do Adam-mini's partitions and Muon reach beside AdamW, with equal tuning?"""

import contextlib
from functools import partial

import study

from paddle_opt_ext import AdamWCustom, AdamWMini, Muon

RATES = (0.001, 0.002, 0.004, 0.008, 0.016)
MINI = partial(AdamWMini.from_model, beta2=0.95)
MUON = partial(Muon.from_model, muon_version=3)  # the scaling under which AdamW's rates suit it
CONTENDERS = {
    "AdamW": lambda model, **options: AdamWCustom(beta2=0.95, **options),
    "Adam-mini": MINI,
    "Adam-mini, a block for each value matrix": partial(MINI, value_blocks="matrix"),
    "one scalar a tensor": partial(MINI, partition="tensor"),
    "Muon": MUON,
    "Muon, int8": partial(MUON, moment_format="int8"),
}


def train(name, rate, seed, steps):
    with contextlib.redirect_stdout(None):  # Muon's routing
        return study.train_language_model(CONTENDERS[name], rate, seed, steps)


def main():
    arguments = study.arguments(__doc__, steps=600)
    steps = arguments.steps
    jobs = [(name, rate, study.TUNING_SEED, steps) for name in CONTENDERS for rate in RATES]
    tuning = study.run_all(train, jobs, arguments.jobs)
    losses = {
        n: {job[1]: run[0][-1] for job, run in tuning.items() if job[0] == n} for n in CONTENDERS
    }
    rows = [[name, *(f"{loss:.3f}" for loss in each.values())] for name, each in losses.items()]
    study.print_table(["tuning loss at rate", *RATES], rows)

    best = {name: study.best_rate(each) for name, each in losses.items()}
    jobs = [(name, best[name][0], seed, steps) for name in CONTENDERS for seed in study.SEEDS]
    results = study.run_all(train, jobs, arguments.jobs)
    rows, lines = [], {}
    for name in CONTENDERS:
        curves, sizes = zip(*(run for job, run in results.items() if job[0] == name))
        final = study.mean_and_spread([curve[-1] for curve in curves])
        rows.append([name, best[name][1], final, f"{sizes[0]:.2f}"])
        lines[name] = ([steps * fifth // 5 for fifth in range(1, 6)], curves)
    study.print_table(["", "rate", "held-out loss", "state bytes a parameter"], rows)
    study.plot(lines, arguments.out / "rules.png", xlabel="step")


if __name__ == "__main__":
    main()
