"""Imports a training script once, then runs its main() in a fork for each list of arguments.

Usage: fork_runs.py SCRIPT RUNS, where RUNS is JSON that maps a new folder to the arguments to run
with there. Importing a suite takes longer than training on it, and a fork still gives each run the
parameter names and global configuration of a fresh process. A run's stderr goes to stderr.txt.
"""

import json
import multiprocessing
import os
import runpy
import sys


def run_in(folder, main, command):
    os.makedirs(folder)
    os.chdir(folder)
    with open("stderr.txt", "w") as stderr:
        os.dup2(stderr.fileno(), sys.stderr.fileno())
    sys.argv = command
    main()


if __name__ == "__main__":
    script, runs = sys.argv[1:]
    main = runpy.run_path(script)["main"]
    for folder, arguments in json.loads(runs).items():
        process = multiprocessing.get_context("fork").Process(
            target=run_in, args=(folder, main, [script, *arguments])
        )
        process.start()
        process.join()
        with open(os.path.join(folder, "exit_code.txt"), "w") as file:
            file.write(str(process.exitcode))
