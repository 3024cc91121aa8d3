"""Products with packed weights, and GGML's dequantizers.

    python benchmarks/quantized.py [--device cuda]

The weights are 10240 x 4096, and calls take turns among ten copies, so that no cache holds them. On a GPU, the rivals
are cuBLAS in bfloat16 and Humming (pip install humming-kernels), and calls are replayed from a CUDA graph. On the CPU,
the rival is ONNX Runtime's MatMulNBits with 8-bit arithmetic, and for one row a plain read of the weights.
"""

import argparse
from functools import partial
from itertools import cycle

import torch
import torch.nn.functional as F
from workloads import compare, random_blocks

import pentode
from pentode import ops
from pentode.backends.select import backend_for
from pentode.backends.work import PackedMatmul
from pentode.formats import GGML_FORMATS

FEATURES, DEPTH, COPIES = 10240, 4096, 10
HUMMING_ERRORS = {"int4": 0.12, "int8": 0.02}  # beside the weights before it rounded them


def in_turn(function, operands):
    turns = cycle(operands)
    return lambda: function(next(turns))


def copies(x):
    return [x.clone() for _ in range(COPIES)]


def check(product, x, weight, tolerance=0.02):
    wanted = x.float() @ weight.float().T
    assert (torch.as_tensor(product()) - wanted).norm() < tolerance * wanted.norm()


def random_k_quant(name):
    """Its values, and copies in the GPU's layout. Only models hold these formats, so there is no public operator."""
    with torch.device("cuda"):
        data = random_blocks(GGML_FORMATS[name], FEATURES, DEPTH, 1 / 64)
    return ops.ggml_dequantize(data, name), copies(backend_for(data.device).lay_out(data, GGML_FORMATS[name]).data)


def multiply(x, weights, format):
    out = x.new_empty(len(x), FEATURES)
    backend_for(x.device).perform(PackedMatmul(x, weights, out, GGML_FORMATS[format]))
    return out


def humming_layer(weight, kind):
    """It rounds the weights itself, with a scale for each 32."""
    from humming.layer import HummingLayer

    settings = {"weight_config": {"dtype": kind, "group_size": 32}, "torch_dtype": weight.dtype}
    layer = HummingLayer(shape_n=FEATURES, shape_k=DEPTH, **settings).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


@torch.no_grad()
def gpu_matmuls():
    dense = copies(torch.randn(FEATURES, DEPTH, dtype=torch.bfloat16, device="cuda") / 64)
    packed = {name: copies(pentode.pack(dense[0], name)) for name in ("q4_0", "q8_0")}
    raw = copies(packed["q4_0"][0].to_bytes())
    k_quants = {name: random_k_quant(name) for name in ("q4_k", "q5_k", "q6_k")}
    humming = {kind: [humming_layer(weight, kind) for weight in dense] for kind in HUMMING_ERRORS}
    for rows in (1, 8, 16, 32, 64, 128, 256, 512, 4096):
        x = torch.randn(rows, DEPTH, dtype=torch.bfloat16, device="cuda")
        products = {name: in_turn(partial(ops.quantized_linear, x), weights) for name, weights in packed.items()}
        on_blocks = in_turn(partial(ops.ggml_gemm, ops.ggml_quantize(x, "q8_1"), a_qtype="q8_1", b_qtype="q4_0"), raw)
        for name, product in [*products.items(), ("q4_0", on_blocks)]:
            check(product, x, packed[name][0].dequantize())
        for name, (values, weights) in k_quants.items():
            products[name] = in_turn(partial(multiply, x, format=name), weights)
            check(products[name], x, values)
        for kind, layers in humming.items():
            products[f"Humming {kind}"] = in_turn(lambda layer, x=x: layer(x), layers)
            check(products[f"Humming {kind}"], x, dense[0], HUMMING_ERRORS[kind])
        rival = {"cuBLAS": in_turn(partial(F.linear, x), dense)}
        compare(f"{rows} rows", products | rival, "cuBLAS", "cuda", in_graph=True)
        if rows == 1:
            compare("The same from Python", products | rival, "cuBLAS", "cuda")
        # Apart, since it draws less power, and whichever ran next would start on a cooler card.
        compare("The same on raw blocks", {"ggml_gemm": on_blocks} | rival, "cuBLAS", "cuda", in_graph=True)


def mat_mul_n_bits(weight):
    """A session with the same codes and scales."""
    import onnx
    import onnxruntime

    blocks = weight.to_bytes().view(FEATURES, -1, GGML_FORMATS["q4_0"].block_bytes)
    codes = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1)
    constants = {
        "codes": codes[..., ::2] | codes[..., 1::2] << 4,
        "scales": blocks[..., :2].contiguous().view(torch.float16).float().flatten(),
    }
    sizes = {"K": DEPTH, "N": FEATURES, "bits": 4, "block_size": 32, "accuracy_level": 4}
    node = onnx.helper.make_node("MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **sizes)
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    stored = [onnx.numpy_helper.from_array(value.numpy(), name) for name, value in constants.items()]
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph([node], "product", [x], [y], stored)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would take the next runner's cores
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def cpu_matmuls():
    weights = copies(pentode.pack(torch.randn(FEATURES, DEPTH) / 64, "q4_0"))
    sessions = [mat_mul_n_bits(weight) for weight in weights]
    for rows in (1, 32, 128, 512):
        x = torch.randn(rows, DEPTH)
        products = {
            "q4_0": in_turn(partial(ops.quantized_linear, x), weights),
            "MatMulNBits": in_turn(lambda session, x=x: session.run(None, {"x": x.numpy()})[0], sessions),
        }
        for product in products.values():
            check(product, x, weights[0].dequantize())
        compare(f"{rows} rows", products, "MatMulNBits", "cpu", calls=COPIES, rest=0.05)


def cpu_streaming():
    x, blocks = torch.randn(1, DEPTH), ops.ggml_quantize(torch.randn(FEATURES, DEPTH), "q4_0")
    for title, matrices in {"each copy": copies(blocks), "all copies as one": [blocks.repeat(COPIES, 1)]}.items():
        packed = [pentode.PackedTensor.from_bytes(matrix, "q4_0") for matrix in matrices]
        reads = {
            "q4_0": in_turn(partial(ops.quantized_linear, x), packed),
            "read": in_turn(torch.sum, [torch.ones(matrix.numel() // 4) for matrix in matrices]),
        }
        compare(f"1 row times {title}", reads, "read", "cpu", calls=COPIES)


def dequantizing(name, block_format, device):
    blocks = (2**28 if device == "cuda" else 2**25) // block_format.values
    data = torch.randint(0, 64, (blocks * block_format.block_bytes,), dtype=torch.uint8, device=device)
    expand = partial(ops.ggml_dequantize, data, name)
    source, target = torch.rand(2, (data.nbytes + expand().nbytes) // 8, device=device)
    compare(name, {"ggml_dequantize": expand, "copy": partial(target.copy_, source)}, "copy", device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    for products in [gpu_matmuls] if device == "cuda" else [cpu_matmuls, cpu_streaming]:
        products()
    for name, block_format in GGML_FORMATS.items():
        dequantizing(name, block_format, device)


if __name__ == "__main__":
    main()
