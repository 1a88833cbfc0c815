"""`python -m heedful.integrations.transformers.serve` is `transformers serve` with heedful's attention.

That command imports no plug-in, and its `--attn-implementation` takes only transformers' own names.
"""

import sys
from typing import Any

from transformers.cli.serving import model_manager
from transformers.cli.transformers import app

LOADER: Any = getattr(model_manager, "ModelLoader", model_manager.ModelManager)  # The latter is older.


def main() -> None:
    validate = LOADER._validate_args

    def choose_heedful(loader: Any) -> None:
        if loader.attn_implementation not in (None, "heedful"):
            sys.exit(f"--attn-implementation: got {loader.attn_implementation}, but this command serves with heedful")
        loader.attn_implementation = None
        validate(loader)
        loader.attn_implementation = "heedful"

    LOADER._validate_args = choose_heedful
    app(["serve", *sys.argv[1:]])


if __name__ == "__main__":
    main()
