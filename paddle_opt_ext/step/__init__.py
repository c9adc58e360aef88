"""One step: gather, plan, run and report. Start reading at run.py."""
