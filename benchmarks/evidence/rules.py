"""What loss do Adam-mini's partitions and Muon reach beside AdamW, at its rate and when tuned?"""

import contextlib
from functools import partial

import study

from paddle_opt_ext import AdamWCustom, AdamWMini, Muon

RATES = (0.001, 0.002, 0.004, 0.008, 0.016)
MINI = partial(AdamWMini.from_model, beta2=0.95)
FACTORED = partial(MINI, partition="factored")
COMPACT = "factored, int8, stochastic"  # with bfloat16 weights
CONTENDERS = {
    "AdamW": lambda model, **options: AdamWCustom(beta2=0.95, **options),
    "Adam-mini": MINI,
    "Adam-mini, a block for each value matrix": partial(MINI, value_blocks="matrix"),
    "one scalar a tensor": partial(MINI, partition="tensor"),
    "factored": FACTORED,
    COMPACT: partial(FACTORED, moment_format="int8", master_format="stochastic"),
    "Muon": Muon.from_model,
    "Muon, int8": partial(Muon.from_model, moment_format="int8"),
}
PLOTTED = ("AdamW", "Adam-mini", "factored", "Muon")


def train(name, rate, seed, steps):
    dtype = "bfloat16" if name == COMPACT else "float32"
    with contextlib.redirect_stdout(None):  # Muon's routing
        return study.train_language_model(CONTENDERS[name], rate, seed, steps, dtype)


def tune(steps, processes):
    """Returns each contender's best rate, and that rate as text."""
    jobs = [(name, rate, study.TUNING_SEED, steps) for name in CONTENDERS for rate in RATES]
    losses = {name: {} for name in CONTENDERS}
    for (name, rate, *_), (curve, _) in study.run_all(train, jobs, processes).items():
        losses[name][rate] = curve[-1]
    rows = [[name, *(f"{loss:.3f}" for loss in each.values())] for name, each in losses.items()]
    study.print_table(["tuning loss at rate", *RATES], rows)
    return {name: study.best_rate(each) for name, each in losses.items()}


def main():
    arguments = study.arguments(__doc__, steps=600)
    steps = arguments.steps
    best = tune(steps, arguments.jobs)
    adamws_rate, _ = best["AdamW"]
    runs = sorted({(name, rate) for name in CONTENDERS for rate in (adamws_rate, best[name][0])})
    jobs = [(*run, seed, steps) for run in runs for seed in study.SEEDS]
    results = study.run_all(train, jobs, arguments.jobs)

    def curves(name, rate):
        return [results[name, rate, seed, steps][0] for seed in study.SEEDS]

    def final_loss(name, rate):
        return study.mean_and_spread([curve[-1] for curve in curves(name, rate)])

    rows = []
    for name, (rate, rate_as_text) in best.items():
        _, size = results[name, rate, study.SEEDS[0], steps]
        losses = [final_loss(name, adamws_rate), rate_as_text, final_loss(name, rate)]
        rows.append([name, *losses, f"{size:.2f}"])
    header = ["", f"loss at {adamws_rate}", "best rate", "loss at that", "state bytes a parameter"]
    study.print_table(header, rows)
    fifths = [steps * fifth // 5 for fifth in range(1, 6)]
    lines = {name: (fifths, curves(name, adamws_rate)) for name in PLOTTED}
    study.plot(lines, arguments.out / "rules.png", xlabel="step")


if __name__ == "__main__":
    main()
