PYTHON ?= python3
NEWEST ?= python3
# Most modules of the dependencies are never imported, so they are compiled on first use.
INSTALL = -m pip install --quiet --disable-pip-version-check --no-compile --editable

.PHONY: demo test test-slow test-newest lint docs soak cluster installs
.NOTPARALLEL:

demo: .venv-demo/.installed
	.venv-demo/bin/skiplock demo

# The tests start hundreds of processes, which must not each compile the source.
COMPILE = -m compileall -q -j 0 src tests

test: .venv/.installed-test
	.venv/bin/python $(COMPILE)
	.venv/bin/pytest -n 4 --dist worksteal -m "not slow"

# Kills, outages, fleets of processes, upgrades, the browser, type checkers and large inputs.
test-slow: .venv/.installed-test-slow
	.venv/bin/python $(COMPILE)
	.venv/bin/pytest -n 4 --dist worksteal -m slow

# What depends most on the version of Python, or needs Django 6: make test-newest NEWEST=python3.14
test-newest: .venv-newest/.installed
	.venv-newest/bin/python $(COMPILE)
	.venv-newest/bin/pytest -n 3 --dist worksteal tests/integrations/test_django.py \
		tests/integrations/test_django_context.py tests/integrations/test_django_databases.py \
		tests/integrations/test_fastapi.py tests/integrations/test_fastapi_transactions.py \
		tests/docs/test_examples.py tests/testing/test_kit.py \
		tests/tasks/test_inject.py tests/tasks/test_definitions.py tests/tasks/test_signatures.py \
		tests/model/test_serialization.py tests/model/test_unknown_fields.py \
		tests/docs/test_example_boards.py

# Ten minutes on each database. For others: make soak SOAK="--minutes 2 --seed 7"
soak: .venv/.installed-test
	for database in postgresql mysql sqlite; do \
		.venv/bin/python -m tests.soak --database $$database $(SOAK) || exit; done

# The wheel and a git install, with each extra alone, in clean environments.
installs: .venv/.installed-test
	.venv/bin/python -m tests.installs

# As root, for the network namespaces. For one run: make cluster CLUSTER="galera --seconds 120"
cluster: .venv/.installed-test
	.venv/bin/python -m tests.cluster $(CLUSTER)

lint: .venv/.installed-lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/mypy --strict --platform win32 --cache-dir .mypy_cache/win32 src
	.venv/bin/lint-imports

# Writes site/. To read it: python3 -m http.server --directory site
docs: .venv/.installed-docs
	.venv/bin/python -m docsite

.venv-demo/.installed: pyproject.toml | .venv-demo/bin/pip
	.venv-demo/bin/python $(INSTALL) .
	@touch $@

.venv/.installed-test .venv/.installed-test-slow .venv/.installed-docs: pyproject.toml | .venv/bin/pip
	.venv/bin/python $(INSTALL) '.[$(@:.venv/.installed-%=%)$(EXTRAS)]'
	@touch $@

.venv/.installed-lint: pyproject.toml | .venv/bin/pip
	.venv/bin/python $(INSTALL) '.[test,lint$(EXTRAS)]'
	@touch $@ .venv/.installed-test

.venv-newest/.installed: pyproject.toml | .venv-newest/bin/pip
	.venv-newest/bin/python $(INSTALL) '.[test$(EXTRAS)]'
	@touch $@

.venv-newest/bin/pip: override PYTHON = $(NEWEST)

# pip comes last, so an environment that was left half made is made again.
.venv/bin/pip .venv-demo/bin/pip .venv-newest/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "Skiplock needs Python 3.11 or newer, and $(PYTHON) is older or missing." >&2; \
		echo "Name another: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(@:/bin/pip=)
