PYTHON ?= python3
INSTALL = -m pip install --quiet --disable-pip-version-check --editable

.PHONY: demo test lint soak
.NOTPARALLEL:

demo: .venv-demo/.installed
	.venv-demo/bin/skiplock demo

test: .venv/.installed-test
	.venv/bin/pytest -n 3

# Ten minutes on each database. For others: make soak SOAK="--minutes 2 --seed 7"
soak: .venv/.installed-test
	for database in postgresql mysql sqlite; do \
		.venv/bin/python -m tests.soak --database $$database $(SOAK) || exit; done

lint: .venv/.installed-lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/lint-imports

.venv-demo/.installed: pyproject.toml | .venv-demo/bin/pip
	.venv-demo/bin/python $(INSTALL) .
	@touch $@

.venv/.installed-test: pyproject.toml | .venv/bin/pip
	.venv/bin/python $(INSTALL) '.[test]'
	@touch $@

.venv/.installed-lint: pyproject.toml | .venv/bin/pip
	.venv/bin/python $(INSTALL) '.[test,lint]'
	@touch $@ .venv/.installed-test

# pip comes last, so an environment that was left half made is made again.
.venv/bin/pip .venv-demo/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "Skiplock needs Python 3.11 or newer, and $(PYTHON) is older or missing." >&2; \
		echo "Name another: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(@:/bin/pip=)
