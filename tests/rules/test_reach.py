"""Other people's correct models raise no finding, and train to the same bits."""

import pytest
import timm
import torch
import torchvision
from torch.utils._pytree import tree_leaves

from safetrain.rules.doors import start_watching
from safetrain.rules.session import Session

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def sampled(in_ci, others):
    return [*in_ci.split(), *(pytest.param(name, marks=pytest.mark.long) for name in others.split())]


def assert_left_alone(train):
    torch.manual_seed(0)
    expected = train()
    for audited in True, False:  # as `check` keeps saved tensors, and as `run` does between its audits
        torch.manual_seed(0)
        with Session(stops=False, on_finding=lambda finding: None) as session:
            session.audits_every_step = audited
            if audited:
                start_watching(session)
            session.watch.switch(True)
            guarded = train()
        assert not session.report.findings, str(session.report)
        torch.testing.assert_close(guarded, expected, rtol=0, atol=0)


def two_steps(model, *inputs):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-5, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        outputs = [output for output in tree_leaves(model(*inputs)) if output is not None]
        sum(output.tanh().mean() for output in outputs).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    "name",
    sampled(
        "mobilenet_v3_small resnet18 shufflenet_v2_x0_5 lraspp_mobilenet_v3_large",
        """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t
        mnasnet0_5 mobilenet_v2 regnet_y_400mf resnext50_32x4d squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32
        deeplabv3_mobilenet_v3_large fcn_resnet50""",
    ),
)
def test_torchvision_classification_and_segmentation(name):
    side = {"inception_v3": 299, "maxvit_t": 224, "vit_b_32": 224}.get(name, 64)
    segments = name in torchvision.models.list_models(torchvision.models.segmentation)
    options = {"weights_backbone": None, "aux_loss": "lraspp" not in name} if segments else {}
    assert_left_alone(lambda: two_steps(torchvision.models.get_model(name, **options), torch.rand(2, 3, side, side)))


@pytest.mark.parametrize(
    "name",
    sampled(
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        """fcos_resnet50_fpn keypointrcnn_resnet50_fpn maskrcnn_resnet50_fpn retinanet_resnet50_fpn ssd300_vgg16
        ssdlite320_mobilenet_v3_large""",
    ),
)
def test_torchvision_detection(name):
    sizes = {} if "ssd" in name else {"min_size": 96, "max_size": 96}
    options = {**sizes, "box_batch_size_per_image": 8} if "rcnn" in name else sizes

    def train():
        target = {
            "boxes": torch.tensor([[10.0, 12, 70, 60]]),
            "labels": torch.tensor([1]),
            "masks": torch.ones(1, 96, 96, dtype=torch.uint8),
            "keypoints": torch.tensor([30.0, 30, 1]).expand(1, 17, 3),
        }
        model = torchvision.models.get_model(name, weights_backbone=None, num_classes=2, **options)
        return two_steps(model, list(torch.rand(2, 3, 96, 96)), [target, target])

    assert_left_alone(train)


@pytest.mark.parametrize(
    "name",
    sampled(
        "test_vit test_nfnet test_efficientnet_evos test_mambaout",
        """beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny coatnet_nano_rw_224 convit_tiny convmixer_768_32
        convnextv2_atto crossvit_tiny_240 cspresnet50 davit_tiny deit_tiny_distilled_patch16_224 dla34 dpn68
        eca_halonext26ts edgenext_xx_small efficientformerv2_s0 efficientvit_b0 eva02_tiny_patch14_224 fastvit_t8
        focalnet_tiny_srf gcvit_xxtiny ghostnetv2_100 gmlp_ti16_224 hgnetv2_b0 hiera_tiny_224 hrnet_w18_small
        inception_next_atto lambda_resnet26t levit_128s mixnet_s mobilenetv4_conv_small mobileone_s0 mobilevitv2_050
        mvitv2_tiny nest_tiny pit_ti_224 poolformerv2_s12 pvt_v2_b0 repghostnet_050 repvit_m0_9 res2net50_48w_2s
        resnest14d rexnet_100 selecsls42 sequencer2d_s skresnet18 starnet_s050 swiftformer_xs tiny_vit_5m_224
        tresnet_m twins_svt_small visformer_tiny volo_d1_224 ese_vovnet19b_dw xcit_nano_12_p16_224""",
    ),
)
def test_timm(name):
    def train():
        model = timm.create_model(name, num_classes=3)
        return two_steps(model, torch.rand(2, *model.pretrained_cfg["input_size"]))

    assert_left_alone(train)


def language_model(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
    extra = {"llama": {"intermediate_size": 32}, "bert": {"intermediate_size": 32, "is_decoder": True}}.get(family, {})
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes, **extra))
    return model, [{"input_ids": row, "labels": row} for row in torch.randint(1, 50, (16, 8))]


@pytest.mark.parametrize(
    ("family", "settings"), [("gpt2", {}), ("llama", {"gradient_checkpointing": True}), ("bert", {"bf16": True})]
)
def test_hugging_face_trainer(family, settings, tmp_path):
    transformers = pytest.importorskip("transformers")

    def train():
        model, rows = language_model(family)
        common = {"max_steps": 3, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, report_to=[], save_strategy="no", **common, **settings)
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        return model.state_dict()

    assert_left_alone(train)


def test_accelerate():
    accelerate = pytest.importorskip("accelerate")

    def train():
        accelerate.state.AcceleratorState._reset_state(True)
        model, rows = language_model("llama")
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        parts = model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(rows, 2)
        model, optimizer, batches = accelerator.prepare(*parts)
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    assert_left_alone(train)


@pytest.mark.long
def test_every_differentiable_operator_in_torchs_own_catalogue():
    from torch.testing._internal.common_methods_invocations import op_db

    def differentiate(operator, function):
        gradients = []
        for _, sample in zip(range(3), operator.sample_inputs("cpu", torch.float32, requires_grad=True)):
            leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
            inputs = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]
            first = sample.input.clone() if torch.is_tensor(sample.input) else sample.input
            outputs = tree_leaves(function(first, *sample.args, **sample.kwargs))
            if losses := [item.to_dense().abs().sum() for item in outputs if getattr(item, "requires_grad", False)]:
                gradients += torch.autograd.grad(losses, inputs, allow_unused=True)
        return [None if item is None else item.to_dense().nan_to_num() for item in gradients]

    checked, failures = 0, {}
    for operator in op_db:
        for function in filter(None, [operator.op, operator.inplace_variant] * operator.supports_autograd):
            try:
                differentiate(operator, function)
            except Exception:  # plain PyTorch refuses it too
                continue
            try:
                assert_left_alone(lambda: differentiate(operator, function))  # noqa: B023
                checked += 1
            except Exception as error:
                failures[operator.full_name] = str(error)[:300]
    assert failures == {} and checked > 600


def test_gradients_are_summed_in_the_same_layout():
    """On a 1 by 1 map both layouts fit one tensor, and its strides pick the kernel."""

    def train():
        model = torchvision.models.mobilenet_v3_small().to(memory_format=torch.channels_last)
        return two_steps(model, torch.rand(4, 32, 32, 3).permute(0, 3, 1, 2))

    assert_left_alone(train)
