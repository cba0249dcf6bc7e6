# Every target sets up what it needs in .venv.
PYTHON ?= python3
# tested: those in constraints.txt. own-torch: the same, around the torch that .venv has. newest: pip's choice.
VERSIONS ?= tested
BIN := .venv/bin
LESSONS ?= $(wildcard lessons/*.ipynb)
# Two workers with a thread each beat one worker with two threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

.NOTPARALLEL:
.PHONY: verify test test-full lint unit notebooks lessons lab docs serve readme constraints

verify: .venv/.runtime
	$(BIN)/gradbook verify

# In CI, a test that lacks its tool (Chromium, say) fails instead of being skipped.
test: export GRADBOOK_NO_SKIP := $(CI)
ifneq ($(CI)$(shell command -v npm),)
# The site's tests reuse what `docs` has built.
test: export GRADBOOK_SITE := $(abspath site)
test: lint docs unit notebooks
else
test: lint unit notebooks
	@echo "Skipped: the site's build and its checks, which need Node.js and npm on PATH."
endif

test-full: test
	$(PYTEST) -m slow

lint: .venv/.everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

unit: .venv/.everything
	$(PYTEST)

# The stored outputs are those of a machine without a GPU.
notebooks lessons: export CUDA_VISIBLE_DEVICES :=

notebooks: .venv/.everything
	$(PYTEST) --dist loadscope --nbval --nbval-current-env $(LESSONS)

# Runs the lessons and stores their outputs, without timings or versions, so that a diff shows real changes.
lessons: .venv/.everything
	OMP_NUM_THREADS=1 PATH="$(abspath $(BIN)):$$PATH" jupyter nbconvert --execute --inplace --coalesce-streams \
		--ExecutePreprocessor.record_timing=False \
		--ClearMetadataPreprocessor.enabled=True \
		--ClearMetadataPreprocessor.clear_cell_metadata=False \
		--ClearMetadataPreprocessor.preserve_nb_metadata_mask=kernelspec \
		$(LESSONS)

# JupyterLab shows the stored pictures of trusted notebooks only. Its root is the clone, so links to docs/ open.
lab: .venv/.everything
	$(BIN)/jupyter trust $(LESSONS)
	$(BIN)/jupyter lab --notebook-dir=. $(firstword $(sort $(LESSONS)))

# ruff, found on PATH, lays out the signatures in the API pages.
MKDOCS := PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs

docs: .venv/.everything
	$(MKDOCS) build --strict

serve: .venv/.everything
	$(MKDOCS) serve

# Rewrites the README's picture and headline figures from results/.
readme: .venv/.everything
	PYTHONPATH=website $(BIN)/python -m book.front

# Records what .venv holds as the tested versions. Run it once `make test VERSIONS=newest` has passed.
constraints: .venv/.everything
	$(BIN)/python .ci/constraints.py > .venv/tested.txt
	mv .venv/tested.txt constraints.txt

# Not python, which a venv that failed half-way has too.
$(BIN)/pip:
	$(PYTHON) -m venv .venv

pins.tested := cat constraints.txt
pins.own-torch := grep -vE '^(torch=|triton=|nvidia-|cuda-)' constraints.txt
pins.newest := true
PINS = $(or $(pins.$(VERSIONS)),$(error VERSIONS is "$(VERSIONS)", but must be tested, own-torch or newest))
# As variables, the constraints also hold for the tools that build the package. A newer pip reads the second.
INSTALL := PIP_CONSTRAINT=.venv/pins.txt PIP_BUILD_CONSTRAINT=.venv/pins.txt $(BIN)/python -m pip install --quiet

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(PINS) > .venv/pins.txt
	$(INSTALL) --editable .
	touch $@

.venv/.everything: pyproject.toml constraints.txt | $(BIN)/pip
	$(PINS) > .venv/pins.txt
	$(INSTALL) --editable ".[lessons,hf,docs,dev]"
	touch $@ .venv/.runtime
