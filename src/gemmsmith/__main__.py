"""`python -m gemmsmith`."""

from gemmsmith.cli import main

raise SystemExit(main())
