"""The training stage: from a dataset to a run directory.

`pipeline.run_training` is the entry point. `runner.Runner` sets up each run, and
`trainer.Trainer.fit` is the training loop.
"""
