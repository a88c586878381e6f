PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test lint peers

demo: .venv/installed
	$(BIN)/raynas search --data digits --out $(DEMO)
	$(BIN)/raynas export $(DEMO)

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What benchmarks/ compares with. These pin other versions of what is already installed.
peers: .venv/installed
	$(BIN)/pip install --quiet --editable '.[peers]'
	$(BIN)/pip install --quiet --no-deps xautodl==1.0.0 nni==3.0 nvidia-modelopt==0.49.0 torchprofile==0.0.4

.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
