"""python run_cases.py MODULE...: runs their cases in one process, and prints as JSON how each failed, or ""."""

import importlib
import json
import os
import sys
import traceback

results = {}
for module in sys.argv[1:]:
    for name, case in vars(importlib.import_module(module)).items():
        if name.startswith("case_"):
            try:
                case()
                results[f"{module}.{name}"] = ""
            except Exception:
                results[f"{module}.{name}"] = traceback.format_exc()
print(json.dumps(results), flush=True)
os._exit(0)  # autograd's thread for a card aborts a Python that ends right after a backward pass
