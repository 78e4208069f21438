"""``python -m kerjepa_core`` is the ``kerjepa`` command; ``torchrun -m`` needs this form."""

from kerjepa_core.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
