PYTHON ?= python3
TOX := .venv/bin/tox

.PHONY: demo test bench

demo: $(TOX)
	@$(TOX) run -q -e demo

test: $(TOX)
	$(TOX) run

bench: $(TOX)
	$(TOX) run -e bench

$(TOX):
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet "tox>=4.22"
