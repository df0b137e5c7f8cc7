"""ms-swift insists on flash attention for joined rows, which needs a GPU. sdpa takes the same sequences."""

import importlib.util

if importlib.util.find_spec("swift.arguments"):
    from swift.arguments import SftArguments
else:
    from swift.llm import TrainArguments as SftArguments

SftArguments._check_padding_free = lambda self: setattr(self, "padding_free", self.padding_free or self.packing)
