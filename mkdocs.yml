site_name: lumen_id
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/site_hooks.py]
exclude_docs: |
  /make_api.py
  /make_pictures.py
  /site_hooks.py
  __pycache__/
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Start: index.md
  - Fit a model: [Tutorial: tutorial-fit.md, logs.md, fitting.md, models.md]
  - Review a firing: [Tutorial: tutorial-review.md, review.md]
  - Diagnose: [Tutorial: tutorial-diagnose.md, diagnosis.md, tracking.md]
  - Control: [Tutorial: tutorial-control.md, design.md, control.md, rl.md, simulators.md]
  - Deploy: [Tutorial: tutorial-deploy.md, export.md, watch.md]
  - The engines: [engine.md, cases.md, gas-generator.md]
  - Reference: [conventions.md, api.md, architecture.md, results.md]
