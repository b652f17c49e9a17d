from mxops.cli import main

raise SystemExit(main())
