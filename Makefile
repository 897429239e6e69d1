PYTHON ?= python3
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
export PATH := $(PATH):/usr/sbin

.PHONY: demo test test-slow test-pythons bench lock

# $(call need,PACKAGES,CHECK) installs Debian packages unless CHECK succeeds, and says so first.
need = @($(2)) >/dev/null 2>&1 || { \
	echo "Installing system packages with apt-get: $(1)"; \
	$(SUDO) apt-get update -qq && $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $(1); }
programs = $(foreach program,$(1),command -v $(program) &&) true

demo: .venv/installed
	$(call need,mosquitto,$(call programs,mosquitto))
	.venv/bin/treecast demo $(if $(FILE),"$(FILE)")

test: .venv/installed-dev
	$(call need,mosquitto curl libfaketime tinyproxy-bin,$(call programs,mosquitto curl tinyproxy) && ls /usr/lib/*/faketime)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/python -m compileall -q treecast_core coordinator edge_agent  # The tests start hundreds of processes.
	PYTHONHASHSEED=0 .venv/bin/pytest -q -n 4 --dist worksteal  # Many tests wait more than they work.

test-slow: .venv/installed-bench test-pythons
	$(call need,nats-server systemd-container debootstrap nftables iproute2,$(call programs,nats-server systemd-nspawn debootstrap nft ip))
	TREECAST_SEEDS=300 PYTHONHASHSEED=0 .venv/bin/pytest -q -n 2 tests/simulation
	$(SUDO) .venv/bin/pytest -q -m slow

# conda-forge's Pythons lack some of what Debian's has. The first also brings conda-forge's Mosquitto.
test-pythons: .venv-conda/installed .venv-newest/installed
	$(call need,mosquitto curl libfaketime tinyproxy-bin,$(call programs,mosquitto curl tinyproxy) && ls /usr/lib/*/faketime)
	PATH="$(CURDIR)/.venv-conda/sbin:$$PATH" PYTHONHASHSEED=0 .venv-conda/bin/pytest -q -n 3 tests/system
	PYTHONHASHSEED=0 .venv-newest/bin/pytest -q -n 3 tests/system

bench: .venv/installed-bench
	$(call need,mosquitto curl nginx-light nftables iproute2 vde-switch vde-wirefilter,$(call programs,mosquitto curl nginx nft ip vde_switch wirefilter))
	.venv/bin/python -m compileall -q treecast_core coordinator edge_agent  # As pip does for users.
	$(SUDO) .venv/bin/python -m bench $(CASES)

lock:
	uv pip compile -q pyproject.toml --extra dev --extra flower --python-version 3.11 --universal --no-header --no-annotate -o requirements-dev.lock

.venv/pyvenv.cfg:
	$(call need,python3-venv,$(PYTHON) -c "import ensurepip")
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml requirements-dev.lock | .venv/pyvenv.cfg
	.venv/bin/pip install -q -c requirements-dev.lock -e .
	@touch $@

.venv/installed-dev: .venv/installed
	.venv/bin/pip install -q -r requirements-dev.lock
	@touch $@

.venv/installed-bench: .venv/installed-dev
	.venv/bin/pip install -q -e ".[bench]"
	@touch $@

.venv-conda/installed: PACKAGES = python=3.12 mosquitto
.venv-newest/installed: PACKAGES = python
.venv-conda/installed .venv-newest/installed: pyproject.toml requirements-dev.lock
	@command -v micromamba >/dev/null || { \
		echo "These tests need micromamba, to fetch Pythons from conda-forge. To install it, see"; \
		echo "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"; exit 1; }
	rm -rf $(@D)
	micromamba create -q -y -p "$(CURDIR)/$(@D)" --override-channels -c conda-forge $(PACKAGES) pip
	$(@D)/bin/python -m pip install -q -r requirements-dev.lock -e .
	@touch $@
