from bdgcnn.cli import main

raise SystemExit(main())
