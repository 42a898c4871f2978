"""``python -m qmosaic`` is the ``qmosaic`` command."""

from qmosaic.cli.main import main

raise SystemExit(main())
