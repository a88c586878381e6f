"""PDNASSearch on a plain param_space, with two metrics: python examples/tune_any_space.py runs/t"""

import sys
from pathlib import Path

from ray import tune
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier

import raynas


def train(config):
    x, held_x, y, held_y = train_test_split(*load_digits(return_X_y=True), random_state=0)
    tree = DecisionTreeClassifier(**config).fit(x, y)
    return {"accuracy": tree.score(held_x, held_y), "leaves": tree.get_n_leaves()}


param_space = {
    "criterion": tune.choice(["gini", "entropy"]),
    "max_depth": tune.randint(2, 16),
    "ccp_alpha": tune.loguniform(1e-4, 1e-1),
    "random_state": 0,
}
goals = {"metric": ["accuracy", "leaves"], "mode": ["max", "min"]}
searcher = raynas.tune.PDNASSearch(**goals, seed=0)

out = sys.argv[1] if sys.argv[1:] else "runs/tune"
with raynas.connect():
    results = tune.Tuner(
        train,
        param_space=param_space,
        tune_config=tune.TuneConfig(search_alg=searcher, num_samples=30, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(Path(out).absolute()), verbose=0),
    ).fit()

for trial in raynas.tune.pareto_front(results, **goals):
    print(f"{trial.metrics['accuracy']:.1%} with {trial.metrics['leaves']} leaves: {trial.config}")
