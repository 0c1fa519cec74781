"""A stand-in for CUDA graphs on a CPU."""

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SYNCHRONIZING_OPERATIONS = ("_local_scalar_dense", "item", "nonzero", "is_nonzero", "masked_select")


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same operations on the same memory, and runs no Python."""

    capture_count = 0

    def __init__(self, work):
        super().__init__()
        self.operations = []
        RecordedGraph.capture_count += 1
        with self:
            work()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in SYNCHRONIZING_OPERATIONS
        result = operation(*args, **(kwargs or {}))
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    def __call__(self):
        for operation, args, kwargs, result in self.operations:
            replayed = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(replayed), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)
