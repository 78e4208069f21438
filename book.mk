# `make book` builds the notebooks and docs/ into a static site, offline. Any warning is an error.
BOOK ?= _build/book

.venv/.book: $(VENV)
	$(BIN)/pip install --quiet --editable ".[book]"
	touch $@

.PHONY: book
book: .venv/.book
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs \
		--doctree-dir _build/doctrees . $(BOOK)
	@echo "Open $(BOOK)/index.html"
