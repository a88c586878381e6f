"""Paths trained stand-alone, weak ones stopped early: python examples/tune_network.py runs/t"""

import sys
from pathlib import Path

from ray import tune
from ray.tune.schedulers import ASHAScheduler

import raynas

trainable = raynas.tune.train_paths(
    "nasbench201", "digits", scale={"width": 8, "depth": 1}, training={"epochs": 8}
)
searcher = raynas.tune.PDNASSearch(trainable.space, limits={"macs": "300k"}, seed=0)

out = sys.argv[1] if sys.argv[1:] else "runs/tune"
with raynas.connect():
    results = tune.Tuner(
        trainable,
        param_space={"training": {"learning_rate": tune.loguniform(0.02, 0.3)}},
        tune_config=tune.TuneConfig(
            metric="accuracy",
            mode="max",
            search_alg=searcher,
            scheduler=ASHAScheduler(grace_period=2),
            num_samples=10,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(storage_path=str(Path(out).absolute()), verbose=0),
    ).fit()

best = results.get_best_result()
print(f"{best.metrics['accuracy']:.1%} with {best.metrics['macs']:,} MACs: {best.config}")
