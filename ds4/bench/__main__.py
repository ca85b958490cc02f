from ds4.bench.cli import main

raise SystemExit(main())
