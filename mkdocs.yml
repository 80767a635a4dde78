site_name: lumen_id
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/site_hooks.py]
exclude_docs: |
  /make_api.py
  /site_hooks.py
  __pycache__/
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Start: index.md
  - Fit a model: [fitting.md, logs.md, models.md, validation.md]
  - Review a firing: [review.md]
  - Diagnose: [diagnosis.md, classification.md, capability.md, tracking.md, life.md]
  - Control: [design.md, control.md, rl.md, simulators.md, dlr-simulator.md]
  - Deploy: [export.md, watch.md]
  - The engines: [engine.md, cases.md, gas-generator.md]
  - Reference: [conventions.md, scale.md, api.md, architecture.md, results.md]
