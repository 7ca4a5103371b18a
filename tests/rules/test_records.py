import pytest
import torch

from safetrain.rules.records import faithful_copy, same_values

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.to(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3),
    "offset": lambda x: x[1:],
    "with gaps": lambda x: x[..., ::2],
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_change_in_any_element_shows_and_a_nan_does_not(layout, dtype):
    tensor = layout(torch.arange(48).view(2, 3, 2, 4).to(dtype))
    tensor[0, 0, 0, 0] = torch.nan
    for index in torch.ones(tensor.shape).nonzero().tolist():
        copy = faithful_copy(tensor)
        assert same_values(copy, tensor)
        copy[tuple(index)] = -1
        assert not same_values(copy, tensor)


def test_an_empty_slice_is_copied():
    assert faithful_copy(torch.ones(4, 6)[:0, ::2]).shape == (0, 3)
