import pytest
import torch
from torch import nn

from tests.models.helpers import built, disturbed

X = torch.rand(2, 1, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("kind", "register"),
    [
        (nn.Conv2d, "register_forward_hook"),
        (nn.Conv2d, "register_forward_pre_hook"),
        (nn.Conv2d, "register_full_backward_hook"),
        (nn.BatchNorm2d, "register_forward_hook"),
    ],
)
def test_hooks_fire_once_and_change_nothing(kind, register, training):
    model = disturbed(built("abanditnas-6:channels=4")).train(training)
    plain = model(X)
    layers, fired = [module for module in model.modules() if isinstance(module, kind)], []
    handles = [getattr(layer, register)(lambda module, *_: fired.append(id(module))) for layer in layers]
    hooked = model(X.clone().requires_grad_())
    hooked.sum().backward()
    assert sorted(fired) == sorted(map(id, layers))
    torch.testing.assert_close(hooked, plain, rtol=1e-4, atol=1e-4)
    for handle in handles:
        handle.remove()
    assert torch.equal(model(X), plain)


def test_a_hook_sees_the_convolution_before_its_batch_norm():
    conv, seen = (model := disturbed(built("abanditnas-6:channels=4")).eval()).model.stem.conv, []
    with nn.modules.module.register_module_forward_hook(lambda *call: seen.append(call)):
        model(X)
    _, (x,), output = next(call for call in seen if call[0] is conv)
    torch.testing.assert_close(output, nn.functional.conv2d(x, conv.weight, padding=1))
