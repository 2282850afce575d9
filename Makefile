PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo lint quick test same-bits lowest install gpu-check

demo: .venv/installed
	$(BIN)/accelerate launch train.py --model efficientnet_b0

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# These need no download, browser or launcher, and cover the main path of training, resuming and fit().
QUICK := tests/test_imports.py tests/config tests/api tests/tasks/images tests/tasks/test_new_kinds.py \
	tests/data/test_pipeline.py tests/data/augment tests/data/sources/test_tables.py tests/engine/test_schedule.py

quick: lint
	$(BIN)/pytest -n 2 --dist worksteal -q $(QUICK) -m 'not slow'

test: lint browser
	$(BIN)/pytest -n 2 --dist worksteal

# Trains, continues and predicts with the working tree and with the commit REF, and compares every bit.
REF ?= HEAD
same-bits: .venv/installed-dev
	LOCKSTEP_REF=$(REF) $(BIN)/pytest -n 2 --dist worksteal tests/same_bits

# Installs the lowest version that pyproject.toml allows of each package that it names, and runs the quick tests.
lowest: | $(BIN)/python
	$(BIN)/pip install uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --python .venv-lowest --resolution lowest-direct -e '.[dev]'
	.venv-lowest/bin/pytest -n 2 --dist worksteal -q $(QUICK) -m 'not slow'

install: .venv/installed

# Installs nothing, so that it runs with no network: in .venv if there is one, else in the Python at hand.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(if $(DATA),--data $(DATA))

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/installed

# The report is tested in a real browser: the system's if there is one, else Debian's as root, else Playwright's.
.PHONY: browser
browser: .venv/installed-dev
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null \
	|| command -v google-chrome >/dev/null \
	|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium; } \
	|| $(BIN)/playwright install chromium
