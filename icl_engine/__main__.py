from icl_engine.cli.main import main

raise SystemExit(main())
