"""Sets a thread up so that user code runs on stand-ins."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from torch.overrides import TorchFunctionMode

from torchpure._torch import patches
from torchpure._torch.autograd import without_saved_tensor_hooks
from torchpure._torch.dispatch import Surroundings, below_autograd, users_function_modes
from torchpure._torch.symbols import is_data_dependent_branch
from torchpure.tracing.callstack import origin_of_error
from torchpure.tracing.interception import Interceptor
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.values import BRANCH_REMEDIES


@contextmanager
def session(recorder: Recorder) -> Iterator[None]:
    modes = users_function_modes()
    with (
        Surroundings.now().cleared().entered(),
        without_saved_tensor_hooks(),
        patches.listening(recorder),
        nullcontext() if recorder.autograd else below_autograd(),
        recorder,
        Interceptor(recorder),
        ExitStack() as stack,
    ):
        for mode in modes:  # They are part of the program. Their own `__enter__` has run already.
            TorchFunctionMode.__enter__(mode)
            stack.push(partial(TorchFunctionMode.__exit__, mode))
        try:
            yield
            if recorder.refusals_elsewhere:
                raise recorder.refusals_elsewhere[0]
        except Exception as error:
            if recorder.refusals_elsewhere:
                raise recorder.refusals_elsewhere[0] from None
            if not is_data_dependent_branch(error):
                raise
            cause = f"Python needs to know {error.cond}, which depends on a tensor's values."  # type: ignore[attr-defined]
            raise recorder.refusal(cause, BRANCH_REMEDIES, origin_of_error(error.__traceback__)) from None
