"""The message about Numba's compilation."""

from types import SimpleNamespace

from numba.core import event

from episodes import numba_runtime


def test_only_first_compilation_of_own_kernel_is_logged(monkeypatch, caplog):
    def send_compile_event(dispatcher):
        with event.trigger_event("numba:compile", data={"dispatcher": dispatcher}):
            pass

    monkeypatch.setattr(numba_runtime._COMPILATION_LISTENER, "has_logged", False)
    kernel = numba_runtime.compile_kernel(lambda: None)
    send_compile_event(SimpleNamespace(py_func=print))
    assert not caplog.messages
    send_compile_event(kernel.parallel)
    send_compile_event(kernel.serial)
    assert [message.startswith("Compiling") for message in caplog.messages] == [True]
