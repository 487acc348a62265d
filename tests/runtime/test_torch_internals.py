"""A failure here means that torch has changed a private name that rbnas uses."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from robustbench_nas.runtime import torch_internals as internals


def test_nested_values_are_taken_apart_and_put_together():
    nested = {"a": (torch.ones(1), 2), "b": [3]}
    leaves, structure = internals.flattened(nested)
    assert leaves == internals.leaves_of(nested) == [1, 2, 3]
    assert internals.unflattened([4, 5, 6], structure) == {"a": (4, 5), "b": [6]}
    assert internals.map_tensors(torch.neg, nested) == {"a": (-1, 2), "b": [3]}


def test_kinds_of_norm_are_told_apart():
    layers = [nn.BatchNorm1d(1), nn.SyncBatchNorm(1), nn.InstanceNorm2d(1), nn.GroupNorm(1, 1)]
    assert list(map(internals.is_batch_norm, layers)) == [True, True, False, False]
    assert list(map(internals.is_batch_or_instance_norm, layers)) == [True, True, True, False]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_own_and_global_hooks_are_seen(kind):
    layer = nn.ReLU()
    with getattr(layer, f"register_{kind}_hook")(print):
        assert internals.is_hooked(layer)
    assert not internals.is_hooked(layer)
    with nn.modules.module.register_module_forward_hook(print):
        assert internals.is_hooked(layer)


def test_a_layer_is_told_the_version_of_its_weights():
    layer, versions = nn.BatchNorm1d(1), []
    layer.register_load_state_dict_pre_hook(lambda *arguments: versions.append(arguments[3].get("version")))
    plain = dict(layer.state_dict())
    layer.load_state_dict(plain)
    layer.load_state_dict(internals.with_layout_versions(plain, layer.state_dict()))
    assert versions == [None, 2]


def test_tensors_move_in_place_and_the_write_is_counted():
    tensor = torch.zeros(1)
    before = internals.write_count(tensor)
    internals.lerp_all([tensor], [torch.ones(1)], 0.25)
    assert tensor == 0.25
    assert internals.write_count(tensor) > before


def test_a_node_gives_what_it_saved_until_that_is_overwritten():
    x = torch.ones(1, requires_grad=True)
    division, squashed = torch.div(x, 4, rounding_mode="floor").grad_fn, x.sigmoid()
    assert (internals.saved(division, "rounding_mode"), internals.saved(division, "other")) == ("floor", 4)
    node = squashed.grad_fn
    assert internals.all_saved(node) == [internals.saved(node, "result")] == [squashed]
    squashed.add_(1)
    with pytest.raises(RuntimeError):
        internals.all_saved(node)


def test_a_function_mode_sees_autograd_switched_and_can_be_left():
    switches = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            switches.append(internals.switches_autograd(func))
            return func(*args, **(kwargs or {}))

    mode = Watching().__enter__()
    try:
        assert (internals.function_mode_count(), internals.innermost_function_mode()) == (1, mode)
        with torch.no_grad():
            torch.ones(1)
    finally:
        internals.leave_function_mode()
    assert internals.function_mode_count() == 0
    assert switches == [True, False, True]


@pytest.mark.filterwarnings("ignore")
def test_a_script_forgets_its_optimised_graphs():
    script = torch.jit.script(nn.ReLU())
    for _ in range(3):  # The first calls are only profiled.
        script(torch.ones(1))
    assert script.get_debug_state().execution_plans
    internals.forget_optimised_graphs(script.forward)
    with pytest.raises(RuntimeError):
        script.get_debug_state()


def test_several_tensors_are_copied_in_one_call():
    tensors = [torch.zeros(2), torch.zeros(())]
    internals.copy_all(tensors, [torch.ones(2), torch.tensor(3.0)])
    assert [tensor.tolist() for tensor in tensors] == [[1, 1], 3]


def test_compiled_code_can_run_as_it_was_written():
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    with internals.uncompiled():
        double(torch.ones(1))
    assert not graphs
    double(torch.ones(1))
    assert graphs


def test_a_compilers_failure_is_told_from_others():
    def broken(graph, inputs):
        raise OSError

    with pytest.raises(RuntimeError) as caught:
        torch.compile(lambda x: x + 1, backend=broken)(torch.ones(1))
    assert internals.is_compiler_failure(caught.value)
    assert not internals.is_compiler_failure(RuntimeError())


def test_the_arguments_that_a_function_writes_are_named():
    functions = torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor, torch.ops.aten.add.out
    assert list(map(internals.written_arguments, functions)) == [[], ["self"], ["out"]]


def test_a_watched_tensor_reports_each_use_once_unless_that_is_turned_off():
    names, tensor = [], torch.ones(1)
    tensor.__class__ = internals.watched_class(
        lambda call, args, _: names.append(call.__name__) or call(*args)
    )
    assert tensor.tolist() == [1]
    with internals.without_torch_functions():
        tensor.neg()
    assert names == ["tolist"]
