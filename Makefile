PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most installed modules are never imported, so Python compiles the others on use, if it may keep the result.
INSTALL := $(BIN)/python -m pip install --quiet $(if $(PYTHONDONTWRITEBYTECODE),,--no-compile)

.PHONY: demo test lint docs notebooks package benchmark install

demo: $(VENV)/.demo
	$(BIN)/python docs/demo.py
	$(BIN)/python -m jaxprob run configs/prior_sensitivity.toml --fresh

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 4

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

# The manual, in site/.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

# make notebooks REFRESH=1 also stores the new outputs.
notebooks: $(VENV)/.notebooks
	$(BIN)/python notebooks/execute.py $(if $(REFRESH),--refresh)

# The wheel and the source archive, in dist/, and a check that the README's example runs once installed.
package: $(VENV)/.package
	rm -f dist/jaxprob-*
	$(BIN)/python -m build
	.ci/check-install $(BIN)/python dist/jaxprob-*.whl $(PINS)

# make benchmark ROWS="S1 S5"
benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks $(ROWS)

# make install EXTRAS="lint test" sets up several targets at once.
install: | $(BIN)/python
	$(INSTALL) --editable ".[$$(echo $(EXTRAS) | tr ' ' ,)]" $(PINS)
	touch $(EXTRAS:%=$(VENV)/.%)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each marker file stands for the extra of the same name.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[$*]" $(PINS)
	touch $@
