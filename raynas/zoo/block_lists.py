"""The block lists of the zoo's mobile networks, as their authors published them.

The notation is timm's: `ir` is an inverted residual, `ds` one without expansion and `cn` a plain
convolution, with repeats, kernel, stride, expansion, output width and squeeze ratio. Repeats and
stride are left out where they are 1. Beyond timm's, `m88` gives the expanded width and `se32` the
squeezed one. `nre` and `nr6` mean ReLU and ReLU6.
"""

BLOCKS = {
    "proxylessnas": """
        ds_k3_c24 ir_k5_s2_e3_c32 ir_k7_s2_e3_c56 ir_k3_e3_c56 ir_k7_s2_e6_c112 ir_k5_e3_c112
        ir_k5_e6_c128 ir_k3_e3_c128 ir_k5_e3_c128 ir_r3_k7_s2_e6_c256 ir_k5_e6_c256 ir_k7_e6_c432
    """,
    "proxylessnas-mobile": """
        ds_k3_c16 ir_k5_s2_e3_c32 ir_k3_e3_c32 ir_k7_s2_e3_c40 ir_k3_e3_c40 ir_r2_k5_e3_c40
        ir_k7_s2_e6_c80 ir_r3_k5_e3_c80 ir_k5_e6_c96 ir_r3_k5_e3_c96 ir_r2_k7_s2_e6_c192
        ir_r2_k7_e3_c192 ir_k7_e6_c320
    """,
    "fairnas-a": """
        ds_k3_c16 ir_k7_s2_e3_c32 ir_k3_e3_c32 ir_k7_s2_e3_c40 ir_k3_e6_c40 ir_k7_e6_c40
        ir_k3_e3_c40 ir_k3_s2_e3_c80 ir_r2_k7_e6_c80 ir_k5_e3_c80 ir_k3_e6_c96 ir_r2_k5_e3_c96
        ir_k3_e6_c96 ir_k3_s2_e6_c192 ir_k7_e6_c192 ir_k3_e6_c192 ir_k7_e6_c192 ir_k5_e6_c320
    """,
    "fairnas-b": """
        ds_k3_c16 ir_k5_s2_e3_c32 ir_k3_e3_c32 ir_k5_s2_e3_c40 ir_k3_e3_c40 ir_k3_e6_c40
        ir_k5_e3_c40 ir_k7_s2_e3_c80 ir_k3_e3_c80 ir_k3_e6_c80 ir_k5_e3_c80 ir_k3_e3_c96
        ir_k3_e6_c96 ir_k7_e3_c96 ir_k3_e3_c96 ir_k7_s2_e6_c192 ir_k5_e6_c192 ir_k7_e6_c192
        ir_k3_e6_c192 ir_k5_e6_c320
    """,
    "fairnas-c": """
        ds_k3_c16 ir_k5_s2_e3_c32 ir_k3_e3_c32 ir_k7_s2_e3_c40 ir_r3_k3_e3_c40 ir_r3_k3_s2_e3_c80
        ir_k3_e6_c80 ir_r4_k3_e3_c96 ir_r2_k7_s2_e6_c192 ir_r2_k3_e6_c192 ir_k5_e6_c320
    """,
    "scarlet-a": """
        ds_k3_c16_nr6 ir_k7_s2_e3_c32 ir_k5_e6_c32 ir_k5_s2_e3_c40 ir_k7_e3_c40_se0.25
        ir_k3_e6_c40_se0.25 ir_k5_e3_c40_se0.25 ir_k3_s2_e6_c80_se0.25 ir_k3_e3_c80
        ir_k7_e3_c80_se0.25 ir_k7_e3_c80 ir_k5_e3_c96 ir_k7_e3_c96_se0.25 ir_k3_e3_c96
        ir_k7_e3_c96_se0.25 ir_k3_s2_e6_c192_se0.25 ir_k5_e6_c192_se0.25 ir_k3_e3_c192_se0.25
        ir_k3_e6_c192_se0.25 ir_k7_e6_c320_se0.25
    """,
    "scarlet-b": """
        ds_k3_c16_nr6 ir_k3_s2_e3_c32_se0.25 ir_k5_e3_c32_se0.25 ir_k3_s2_e3_c40_se0.25
        ir_k7_e6_c40_se0.25 ir_k3_e3_c40 ir_k5_e3_c40 ir_k7_s2_e6_c80_se0.25 ir_k3_e3_c80_se0.25
        ir_k5_e3_c80 ir_r2_k3_e3_c96_se0.25 ir_k7_e6_c96_se0.25 ir_k3_e3_c96_se0.25
        ir_r2_k5_s2_e6_c192_se0.25 ir_k7_e6_c192_se0.25 ir_k5_e6_c320_se0.25
    """,
    "scarlet-c": """
        ds_k3_c16_nr6 ir_k5_s2_e3_c32_se0.25 ir_k3_e3_c32_se0.25 ir_k5_s2_e3_c40_se0.25 ir_k3_e3_c40
        ir_k7_s2_e6_c80_se0.25 ir_r2_k3_e3_c80_se0.25 ir_k5_e3_c80 ir_k7_e3_c96_se0.25 ir_k7_e3_c96
        ir_k3_e3_c96_se0.25 ir_k7_e3_c96_se0.25 ir_k3_s2_e3_c192_se0.25 ir_k3_e6_c192_se0.25
        ir_k7_e6_c192_se0.25 ir_k5_e6_c320_se0.25
    """,
    "moga-a": """
        ds_k3_c16_nre_noskip ir_k5_s2_e6_c24_nre ir_k7_e6_c24_nre ir_k3_s2_e6_c40_nre
        ir_k3_e6_c40_se0.25_nre ir_k3_e3_c40_se0.25_nre ir_k3_s2_e6_c80_se0.25 ir_k3_e6_c80
        ir_k7_e6_c80 ir_k7_e3_c80_se0.25 ir_k7_e6_c112 ir_k3_e6_c112 ir_k3_s2_e6_c160
        ir_r2_k5_e6_c160_se0.25
    """,
    "moga-b": """
        ds_k3_c16_nre_noskip ir_r2_k3_s2_e3_c24_nre ir_k7_s2_e6_c40_nre ir_k3_e3_c40_nre
        ir_k5_e6_c40_nre ir_k3_s2_e6_c80_se0.25 ir_k5_e6_c80_se0.25 ir_k3_e3_c80 ir_k7_e6_c80_se0.25
        ir_k7_e6_c112 ir_k5_e3_c112 ir_r2_k7_s2_e6_c160_se0.25 ir_k3_e6_c160_se0.25
    """,
    "moga-c": """
        ds_k3_c16_nre_noskip ir_k5_s2_e3_c24_nre ir_k3_e3_c24_nre ir_k5_s2_e3_c40_nre
        ir_k3_e3_c40_nre ir_k5_e3_c40_nre ir_k5_s2_e3_c80 ir_k5_e6_c80_se0.25 ir_r2_k5_e3_c80
        ir_k3_e6_c112 ir_k3_e6_c112_se0.25 ir_r3_k3_s2_e6_c160_se0.25
    """,
    "dna-a": """
        ds_k3_c16_se0.25 ir_k5_s2_e3_c24_se0.25 ir_k3_e3_c24_se0.25 ir_k3_e6_c24_se0.25
        ir_r2_k3_s2_e3_c40_se0.25 ir_k5_e3_c40_se0.25 ir_k3_e6_c40_se0.25 ir_k7_s2_e6_c80_se0.25
        ir_k3_e3_c80_se0.25 ir_k5_e3_c80_se0.25 ir_k3_e6_c80_se0.25 ir_k5_e6_c96_se0.25
        ir_r2_k5_e3_c96_se0.25 ir_k5_e6_c96_se0.25 ir_k5_s2_e6_c160_se0.25 ir_r3_k5_e3_c160_se0.25
        ir_k5_e6_c160_se0.25 ir_k3_e6_c320_se0.25
    """,
    "dna-b": """
        ds_k3_c16_se0.25 ir_k3_s2_e3_c24_se0.25 ir_k5_e3_c24_se0.25 ir_k7_e6_c24_se0.25
        ir_k7_s2_e6_c40_se0.25 ir_k5_e3_c40_se0.25 ir_k7_e6_c40_se0.25 ir_k5_s2_e6_c80_se0.25
        ir_r2_k5_e3_c80_se0.25 ir_k3_e6_c80_se0.25 ir_k5_e6_c96_se0.25 ir_r2_k5_e3_c96_se0.25
        ir_k5_e6_c96_se0.25 ir_k7_s2_e6_c192_se0.25 ir_r3_k5_e3_c192_se0.25 ir_k7_e6_c192_se0.25
        ir_k3_e6_c320_se0.25
    """,
    "dna-c": """
        ds_k3_c16_se0.25 ir_k5_s2_e6_c24_se0.25 ir_k3_e6_c24_se0.25 ir_r2_k5_s2_e6_c40_se0.25
        ir_k3_e6_c40_se0.25 ir_k5_e6_c40_se0.25 ir_k5_s2_e6_c80_se0.25 ir_k3_e6_c80_se0.25
        ir_r2_k5_e6_c80_se0.25 ir_k3_e6_c112_se0.25 ir_r2_k5_e6_c112_se0.25 ir_k5_e3_c112_se0.25
        ir_k5_s2_e6_c192_se0.25 ir_k5_e3_c192_se0.25 ir_r2_k5_e6_c192_se0.25 ir_k3_e6_c320_se0.25
    """,
    "dna-d": """
        ds_k3_c16_se0.25 ir_k7_s2_e6_c24_se0.25 ir_k5_e6_c24_se0.25 ir_k7_e6_c24_se0.25
        ir_r4_k7_s2_e6_c40_se0.25 ir_k7_s2_e6_c80_se0.25 ir_r2_k5_e6_c80_se0.25 ir_k7_e6_c80_se0.25
        ir_k7_e6_c112_se0.25 ir_k5_e6_c112_se0.25 ir_k7_e6_c112_se0.25 ir_k5_e6_c112_se0.25
        ir_k7_s2_e6_c192_se0.25 ir_r3_k5_e6_c192_se0.25 ir_k7_e6_c192_se0.25 ir_k3_e6_c320_se0.25
    """,
    "fbnet-v2": """
        ds_k3_c16 ir_k5_s2_m88_c24 ir_r2_k5_m48_c24 ir_k5_s2_m128_c32_se32_nre
        ir_k5_m112_c32_se32_nre ir_r2_k5_m144_c32_se40_nre ir_k5_s2_m184_c64 ir_k3_m136_c64
        ir_k3_m320_c104 ir_k5_m264_c104_se64 ir_k5_m184_c104_se48 ir_k5_m392_c112_se96
        ir_k3_s2_m624_c184_se160 ir_k5_m520_c184_se128 ir_k5_m896_c184_se224 cn_k1_c224_nre
    """,
}
