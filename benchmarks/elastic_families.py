"""Which of timm's further families `raynas.elastic` can cut, by the checks of the tests.

python benchmarks/elastic_families.py
"""

import sys
import time
from pathlib import Path

import timm
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from families import check_family

MODELS = """
resnext26ts seresnet18 res2net50_26w_4s resnest14d skresnet18 ecaresnet26t dpn68 dla34 cspresnet50
vgg11_bn inception_v3 legacy_xception ghostnet_100 hrnet_w18_small mixnet_s rexnet_100 repvgg_a0
mobilenetv4_conv_small ese_vovnet19b_dw nf_resnet26 deit_tiny_distilled_patch16_224
swin_tiny_patch4_window7_224 mixer_s32_224 poolformer_s12 mobilevit_xxs levit_128s pvt_v2_b0
efficientformer_l1 edgenext_xx_small xcit_nano_12_p16_224
"""


def main():
    torch.set_num_threads(1)
    names, passed = sys.argv[1:] or MODELS.split(), 0
    for name in names:
        torch.manual_seed(0)
        model, began = timm.create_model(name, num_classes=10), time.perf_counter()
        facts = model.pretrained_cfg
        side = facts["input_size"][1] if facts.get("fixed_input_size") else 96
        try:
            supernet, least = check_family(model, torch.rand(2, 3, side, side))
        except Exception as error:
            print(f"{name} fails: {error!r}", flush=True)
            continue
        passed += least < 0.25
        print(
            f"{name}: {len(supernet.space.choices)} choices, {len(supernet.stays_whole)} parts "
            f"whole, down to {least:.1%} of the MACs, in {time.perf_counter() - began:.1f} s",
            flush=True,
        )
    print(f"{passed} of {len(names)} pass")


if __name__ == "__main__":
    main()
