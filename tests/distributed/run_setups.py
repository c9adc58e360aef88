"""What each rank runs: python run_setups.py TOPOLOGY FOLDER (first | resume).

The first run trains, evaluates, saves and trains on. The second goes on from what that saved.
FOLDER/selected lists the runs and faults to take.
"""

import functools
import gc
import pickle
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import cut_matrices
import faults
import model as m
import paddle
import paddle.distributed as dist
import second_device
import setups
from suites import TOPOLOGIES, runs_of

RANK = dist.get_rank()


@functools.cache
def stock_counts(name):
    """Returns what the device counts in stock AdamW's second step under that setup."""
    run = getattr(setups, name)("stock", m.VARIANTS[getattr(setups, name).stock_variant])
    run.step(0)
    return run.step(1, second_device.counting)


def first(name, rule, variant, forms, folder):
    run = getattr(setups, name)(rule, m.VARIANTS[variant])
    norms, tracked = [], []
    plan = rule != "stock" and run.plan()
    for step in range(m.STEPS):
        tracked.append(run.step_and_track(step))
        norms.append(rule != "stock" and run.inner.last_step.grad_norm)
        if step + 1 == m.SAVED_AFTER:
            run.evaluate()
            saved = run.weights()
            if "files" in forms:
                run.save(str(folder / f"{RANK}.pdopt"))
            if "flex" in forms:
                state = run.optimizer.sharded_state_dict(m.sharded(run.model))
                dist.save_state_dict(state, str(folder / "flex"))
    result = {"saved": saved, "weights": run.weights(), "norms": norms, "tracked": tracked}
    if second_device.IS_WANTED:
        # The two steps after the start or a save make the plan, and upload its constants.
        result["waits"] = run.step(m.STEPS, second_device.counting).waits
        if run.can_track:
            run.optimizer.track_norms = True
            result["tracked_waits"] = run.step(m.STEPS + 1, second_device.counting).waits
        result["stock_waits"] = stock_counts(name).waits
    if rule != "stock":
        result |= {"plans": [plan, run.plan()], "held": run.optimizer.memory_summary()}
        result |= {"float32": run.float32_weights(), "masters": run.own_masters()}
        result["last"] = run.weights()
    return result


def resume(name, rule, variant, forms, folder):
    saved, results = pickle.loads((folder / f"first{RANK}").read_bytes())["saved"], {}
    for form in forms:
        run = getattr(setups, name)(rule, m.VARIANTS[variant], saved)
        if form == "files":
            run.load(str(folder / f"{RANK}.pdopt"))
        else:
            state = run.optimizer.sharded_state_dict(m.sharded(run.model))
            dist.load_state_dict(state, str(folder / "flex"))
        for step in range(m.SAVED_AFTER, m.STEPS):
            run.step(step)
        results[form] = run.weights()
    return results


def record(file, work, *arguments):
    file.parent.mkdir(exist_ok=True)
    try:
        result = work(*arguments)
    except BaseException:
        result = traceback.format_exc()
        print(file, result, flush=True)
    file.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    topology, root, phase = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    gc.freeze()  # or each collection, which Paddle's checkpoints ask for, walks all of Paddle
    if not second_device.IS_WANTED:
        paddle.set_device("cpu")
        paddle.Tensor.cuda = lambda tensor: tensor  # dist.load_state_dict takes a GPU for granted
    setups.start(TOPOLOGIES[topology].degrees)
    selected = (root / "selected").read_text().split()
    for run in runs_of(topology):
        folder = root / "-".join(run[:3])
        if folder.name in selected:
            record(folder / f"{phase}{RANK}", globals()[phase], *run, folder)
    for fault, name in TOPOLOGIES[topology].faults if phase == "first" else ():
        folder = root / f"{fault}-{name}"
        if folder.name in selected:
            check = getattr(faults, fault, None) or getattr(cut_matrices, fault)
            record(folder / f"{phase}{RANK}", check, getattr(setups, name), folder)
    dist.barrier()
