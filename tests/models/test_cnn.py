import pytest
import timm
import torch
from torch import nn

from reidmix.models.backbones import cnn
from reidmix.models.backbones.cnn import Cnn
from reidmix.models.configs import StudentConfig
from reidmix.models.student import Student
from reidmix.runtime import device as device_module
from reidmix.runtime.device import select_hardware
from reidmix.runtime.openvino_graph import compile_cnn


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_batch_norm_folding_preserves_output(name):
    torch.manual_seed(0)
    reference, pixels = Cnn(name, 1, False, torch.float32).train(), torch.rand(4, 3, 64, 32)
    for parameter in reference.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    reference(pixels)  # updates the running statistics
    fused = reference.copy_for_inference()
    torch.testing.assert_close(fused(pixels), reference.eval()(pixels), atol=1e-4, rtol=1e-4)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fused.modules())


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_optimized_backward_pass_matches_timm_gradients(name, monkeypatch):
    monkeypatch.setattr(device_module, "_AVX2", True)
    torch.manual_seed(0)
    optimized, pixels = Cnn(name, 2, False, torch.float32).train().double(), torch.rand(4, 3, 64, 32).double()
    reference = timm.create_model(name, num_classes=0).double()
    reference.load_state_dict(optimized.net.state_dict())
    optimized(pixels).square().sum().backward()
    reference((pixels - optimized.mean) / optimized.deviation).square().sum().backward()
    torch.testing.assert_close(*([parameter.grad for parameter in net.parameters()] for net in (optimized, reference)))


@pytest.mark.parametrize("backbone", ["mobilenetv3_large_100", "test_resnet", "test_efficientnet"])
def test_openvino_student_matches_torch(backbone):
    torch.manual_seed(0)
    student = Student(StudentConfig(backbone=backbone, stage=3, stripes=3, dim=16), False, torch.float32)
    pixels = torch.rand(5, 3, 64, 32)
    student.head(student.pool_stripes(student.backbone.train()(pixels)))  # so that the batch norms have statistics
    with torch.no_grad():
        compiled = compile_cnn(student.build_feature_fn(), (64, 32), select_hardware("cpu", "fp32"))
        torch.testing.assert_close(compiled(pixels), student.build_feature_fn()(pixels), atol=1e-4, rtol=1e-3)


def test_compile_cnn_returns_none_for_unsupported_or_mismatched_function():
    hardware = select_hardware("cpu", "fp32")
    assert compile_cnn(lambda x: x.flatten(1).cumsum(1), (4, 4), hardware) is None
    assert compile_cnn(lambda x: x.to(torch.int64).to(x.dtype).flatten(1), (4, 4), hardware) is None


def test_depthwise_bf16_gradients_match_conv2d():
    layer, x = nn.Conv2d(8, 8, 5, 2, 2, groups=8), torch.rand(4, 8, 10, 6).bfloat16()
    gradients = []
    for layer_type in (nn.Conv2d, cnn._Depthwise):
        layer.__class__ = layer_type
        with torch.autocast("cpu"):
            output = layer(x)
        gradients += torch.autograd.grad(output.float().square().sum(), layer.weight)
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(*gradients, rtol=0.03, atol=0.1)
