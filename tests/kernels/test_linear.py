import random
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from support.backends import open_backend
from support.formats import READ_ONLY
from support.matmuls import ROLES, check, check_post_norm, linear_case, post_norm_case
from support.rig import Rig, assert_close, rounding, with_twin

from pentode.formats import INT8, Q4_0, Q8_0, BlockFormat, format_name
from pentode.formats.float8 import FLOAT8_FORMATS, float8_blocks
from pentode.formats.k_quants import Q5_K, Q6_K
from pentode.formula import activations, epilogues
from pentode.ir.plan import Linear, Norm

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# M, N, K: one row, odd remainders of every tile, and many rows.
SIZES = [(1, 70, 160), (2, 34, 32), (7, 130, 96), (9, 48, 2208), (43, 66, 288), (203, 98, 64)]


@pytest.fixture
def sizes(is_brief):
    """Triton's routes meet many rows in `test_every_gpu_route`, and a long row in the test for a bias."""
    return [(1, 22, 288), (2, 10, 32), (19, 34, 160)] if is_brief else SIZES


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("stored_as", [F32, Q8_0, Q4_0], ids=format_name)
def test_matmuls_are_exact_to_float32(backend, sizes, stored_as, role, request):
    if role != "project":
        request.getfixturevalue("on_one_isa")
    for size in sizes:
        check(backend, linear_case(size, stored_as, role, whole=True), 1e-5)


@pytest.mark.parametrize("fine_input", [False, True], ids=["rounded", "fine"])
@pytest.mark.parametrize("stored_as", READ_ONLY, ids=format_name)
@pytest.mark.usefixtures("on_one_isa")
def test_matmuls_in_the_formats_that_are_only_read(backend, is_brief, is_exhaustive, stored_as, fine_input):
    if is_brief and fine_input:
        pytest.skip("Triton's kernels never round the input, so this repeats the other case")
    if fine_input and backend.device.type == "cpu" and stored_as not in (Q5_K, Q6_K) and not is_exhaustive:
        pytest.skip("needs a GPU or --exhaustive")
    shapes = [(1, 10, 3), (7, 34, 1)] if is_brief else [(1, 70, 3), (7, 34, 1), (19, 34, 2)]
    for rows, n, superblocks in shapes:
        size = rows, n, superblocks * stored_as.values
        check(backend, linear_case(size, stored_as, "residual", whole=True, fine_input=fine_input), 1e-5)


@pytest.mark.parametrize("stored_as", [Q8_0, Q4_0], ids=format_name)
def test_rounding_the_input_costs_what_8_bits_should(backend, sizes, stored_as):
    for size in sizes:
        check(backend, linear_case(size, stored_as, "project"), 0.015)


def test_integer_sums_are_not_biased(backend):
    """Over a long row, a bias in each block would show in the mean error."""
    ((got, wanted),) = with_twin(backend, linear_case((9, 256, 2208), Q8_0, "project"))
    assert abs((got - wanted).mean()) < 4 * (got - wanted).std() / got.numel() ** 0.5


@pytest.mark.parametrize("stored_as", [Q8_0, Q4_0], ids=format_name)
def test_a_fine_input_keeps_16_bits(backend, sizes, stored_as):
    for size in sizes:
        check(backend, linear_case(size, stored_as, "project", fine_input=True), 0.015 / 256)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=format_name)
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.usefixtures("on_one_isa")
def test_half_precision(backend, dtype, packed):
    stored_as, tolerance = (Q4_0, 0.025) if packed else (dtype, rounding(dtype))
    for size in (SIZES[0], SIZES[4]):
        check(backend, linear_case(size, stored_as, "gate", dtype, out_dtype=dtype), 2 * tolerance)
        check(backend, linear_case(size, stored_as, "residual", dtype, x_dtype=dtype), tolerance)


@pytest.mark.parametrize("function", [activations.relu, activations.silu, activations.gelu], ids=lambda f: f.__name__)
@pytest.mark.usefixtures("on_one_isa")
def test_activations(backend, function):
    check(backend, linear_case((3, 70, 64), Q4_0, epilogues.activation(function, gated=False), whole=True), 1e-5)


@pytest.mark.parametrize(
    ("stored_as", "dtype", "gated", "fine_input", "tolerance"),
    [
        pytest.param(F32, F32, True, False, 1e-5, id="float32"),
        pytest.param(Q8_0, F32, False, False, 0.02, id="q8_0"),
        pytest.param(Q4_0, F32, False, True, 0.02 / 256, id="q4_0-fine"),
        pytest.param(BF16, BF16, False, False, 2 * rounding(BF16), id="bfloat16", marks=pytest.mark.exhaustive),
        pytest.param(Q4_0, F16, True, False, 0.03, id="q4_0-float16", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.usefixtures("on_one_isa")
def test_layer_norm_and_biases(backend, sizes, stored_as, dtype, gated, fine_input, tolerance):
    for size in [*sizes, *[(3, 22, 45)] * (stored_as == F32)]:
        check_post_norm(backend, post_norm_case(size, stored_as, dtype, gated, fine_input), tolerance)


@pytest.mark.parametrize("rows", [1, 19])
def test_layer_norm_of_rows_whose_mean_dwarfs_their_deviation(backend, rows):
    rig, columns = Rig(backend, seed=0), 96
    x, weight, norm = rig.normal(rows, columns) + 1000, rig.normal(34, columns), rig.layer_norm(columns, 1e-5)
    out, normed = rig.output(rows, 34), rig.output(rows, columns)
    rig.run(Linear(rig.rows(x), rig.matrix(weight, F32), out, norm, normed=normed))
    wanted = torch.layer_norm(x.double(), [columns], norm.weight.cpu().double(), norm.bias.cpu().double(), 1e-5)
    # Rounding the mean to float32 costs 3e-5, and mean(x^2) - mean(x)^2 would be off by several percent.
    assert_close(normed.cpu(), wanted.float(), 2e-4)
    assert_close(out.cpu(), wanted.float() @ weight.T, 2e-4)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.usefixtures("on_one_isa")
def test_random_shapes(backend, seed):
    draw = random.Random(seed)
    stored_as = draw.choice([F32, Q8_0, Q4_0])
    packed = isinstance(stored_as, BlockFormat)
    size = draw.randint(1, 70), 2 * draw.randint(1, 70), 32 * draw.randint(1, 9) if packed else draw.randint(1, 200)
    check(backend, linear_case(size, stored_as, draw.choice(list(ROLES)), whole=packed), 1e-5, seed)


@pytest.mark.parametrize(
    ("stored_as", "dtype", "role"),
    [
        *((stored_as, F32, "gate") for stored_as in (F32, Q8_0, Q4_0)),
        *[(BF16, BF16, "gate"), (F16, F16, "residual")],
        *[(Q4_0, BF16, "gate"), (Q4_0, F16, "residual"), (Q8_0, BF16, "residual"), (INT8, F16, "project")],
        *((stored_as, BF16, "gate") for stored_as in READ_ONLY),
        *((stored_as, F16, "residual") for stored_as in READ_ONLY),
    ],
    ids=lambda x: x if isinstance(x, str) else format_name(x),
)
def test_every_gpu_route(backend, is_brief, stored_as, dtype, role, monkeypatch):
    if not hasattr(backend, "routes"):
        pytest.skip("only GPU backends choose among routes")
    if stored_as in READ_ONLY and backend.device.type == "cpu":
        pytest.skip("Triton's routes share one decoder, and its interpreter is slow")
    if is_brief and (stored_as, dtype) not in [(F32, F32), (Q4_0, F16)]:
        pytest.skip("needs a GPU or --exhaustive")
    from pentode.backends.triton import backend as lowering

    rig = Rig(backend, seed=0)
    step = Linear(
        rig.output(1, 256, dtype), rig.matrix(rig.normal(1, 256), stored_as), rig.output(1, 1), precision=dtype
    )
    routes = backend.routes(step) + backend.routes(replace(step, fine_input=True))
    for route in dict.fromkeys(routes):
        monkeypatch.setattr(lowering, "choose_route", lambda step, routes, route=route: route)
        rows = 9 * route.rows + 5 if hasattr(route, "rows") else route.most_rows  # more than one band of tiles
        shallow, deep = (512, 4352) if getattr(stored_as, "blocks", 1) > 1 else (160, 4128)
        for size in [(rows, 134, shallow), *[(min(rows, 21), 70, deep)] * (backend.device.type != "cpu")]:
            check(backend, linear_case(size, stored_as, role, dtype, dtype, whole=True), rounding(dtype))


@pytest.mark.parametrize(("stored_as", "dtype"), [(Q8_0, BF16), (Q4_0, F16), (BF16, BF16), (F16, F16)], ids=format_name)
@pytest.mark.parametrize(("n", "k"), [(70, 160), (1101, 1024), (390, 2208), (4231, 1024)])
@pytest.mark.parametrize("card", ["cuda", "sm_80"])
def test_layer_norm_and_biases_on_cuda(card, n, k, stored_as, dtype):
    """Between them, these sizes take every route, and most tilings."""
    backend, tolerance = open_backend(card), 0.03 if stored_as == Q4_0 else 2 * rounding(dtype)
    for rows in 3, 13, 29, 61, 125, 700:
        check_post_norm(backend, post_norm_case((rows, n, k), stored_as, dtype, gated=n % 2 == 0), tolerance)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=format_name)
@pytest.mark.parametrize("card", ["cuda", "sm_80"])
def test_a_layer_norms_outliers_leave_a_fine_input_its_other_values(card, dtype):
    def case(rig):
        norm, values = rig.layer_norm(1024), rig.normal(4096, 1024, scale=1 / 32)
        norm.weight[3::32], values[:, 3::32] = 400, 0
        weight, outs = rig.matrix(values, Q8_0), [rig.output(rows, 4096, dtype) for rows in (1, 13, 29, 61, 200)]
        for out in outs:
            rig.run(Linear(rig.rows(rig.normal(len(out), 1024)), weight, out, norm, precision=dtype, fine_input=True))
        return outs

    check(open_backend(card), case, 2 * rounding(BF16))


@pytest.mark.usefixtures("on_one_isa")
def test_a_float32_input_with_no_norm_may_be_rounded_to_bfloat16(backend, is_brief):
    rows = 19 if is_brief else 700
    check(backend, linear_case((rows, 34, 160), Q8_0, "residual", BF16, whole=True), rounding(BF16))


@pytest.mark.parametrize(("stored_as", "dtype"), [(Q8_0, BF16), (Q8_0, F16), (F16, F16)], ids=format_name)
@pytest.mark.parametrize("rows", [3, 70])
def test_a_large_mean_is_taken_away_before_any_rounding_on_cuda(rows, stored_as, dtype):
    def case(rig):
        x, out = rig.rows(rig.normal(rows, 992) + 1000), rig.output(rows, 70)
        x[1] -= 1000 * (torch.arange(992, device=x.device) % 300 > 0)  # a few outliers, which must not set the mean
        rig.run(Linear(x, rig.matrix(rig.normal(70, 992), stored_as), out, rig.layer_norm(992), precision=dtype))
        return [out]

    check(open_backend("cuda"), case, 0.02)


@pytest.mark.parametrize("stored_as", [Q4_0, Q8_0, Q5_K], ids=format_name)
@pytest.mark.parametrize(("n", "k"), [(4230, 1280), (9000, 2304), (34, 12544)])
def test_few_rows_times_a_large_matrix_on_cuda(stored_as, n, k):
    """The tiling follows from the matrix's shape, so small ones do not reach it."""
    for rows in 7, 16, 29:
        case = linear_case((rows, n, k), stored_as, "residual", BF16, BF16, fine_input=True)
        check(open_backend("cuda"), case, rounding(BF16))


@pytest.mark.parametrize(
    ("stored_as", "dtype", "role"),
    [(Q8_0, BF16, "residual"), (Q4_0, F16, "gate"), (Q6_K, BF16, "project"), (Q5_K, F16, "residual")],
    ids=lambda x: x if isinstance(x, str) else format_name(x),
)
@pytest.mark.parametrize("card", ["cuda", "sm_80"])
def test_every_tile_and_grid_on_cuda(card, stored_as, dtype, role, monkeypatch):
    backend = open_backend(card)
    from pentode.backends.cuda import tiled_matmul as tiled

    is_hopper, k = backend._gpu.architecture == 90, 1792 if stored_as.blocks > 1 else 1696
    for tile in tiled._HOPPER_TILES if is_hopper else tiled._AMPERE_TILES:
        # So many SMs share one tile, split a last wave, and take whole tiles in turn.
        for rows, n, sm_count in (tile.tokens - 3, 70, 8), (3 * tile.tokens + 5, 646, 10), (2 * tile.tokens, 256, 2):
            monkeypatch.setattr(
                backend, "routes", Mock(return_value=[tiled.TiledMatmul(tile, (tile,), sm_count, is_hopper)])
            )
            check(
                backend,
                linear_case((rows, n, k), stored_as, role, dtype, dtype, dtype, whole=True),
                2 * rounding(dtype),
            )


@pytest.mark.parametrize("stored_as", [Q8_0, Q4_0], ids=format_name)
@pytest.mark.parametrize("rows", [3, 20])
def test_extreme_codes_do_not_saturate(backend, stored_as, rows):
    def case(pattern, rig):
        data = stored_as.encode(torch.ones(32, 64)).unflatten(1, (2, -1))
        data[::2, :, 2:], data[1::2, :, 2:] = (0x80, 0x7F) if stored_as.bits == 8 else (0x00, 0xFF)
        data[2, :, 2::2] = data[1, :, 2::2]
        x, out = torch.tensor(pattern).repeat(rows, 64 // len(pattern)).float(), rig.output(rows, 32)
        x[1] = -x[1]
        rig.run(Linear(rig.rows(x), rig.backend.lay_out(rig.place(data.flatten(1)), stored_as), out))
        return [out]

    check(backend, partial(case, [127, 0, 64, 63, 64, 60, 62, 62, *[0] * 8]), 1e-5)
    # These are rounded, on AVX2 to a coarser scale. A sum that wrapped would be off by about as much as it is.
    for pattern in [1], [1, 0], [1, -1], [1, 1, *[0] * 14], [127, 0, 64, 63], [30.5, 31.5, 31.5, 32]:
        check(backend, partial(case, pattern), 0.02)


@pytest.mark.parametrize("stored_as", [Q5_K, Q6_K], ids=format_name)
def test_the_largest_k_quant_codes_do_not_saturate(backend, stored_as):
    def case(rig):
        data = torch.full((32, stored_as.block_bytes), 0xFF, dtype=torch.uint8)
        data.view(torch.float16)[:, [part.offset // 2 for part in stored_as.coefficients]] = 1
        x, out = rig.rows(torch.tensor([[127.0], [-127.0]]).expand(2, 256)), rig.output(2, 32)
        rig.run(Linear(x, rig.backend.lay_out(rig.place(data), stored_as), out))
        return [out]

    check(backend, case, 1e-5)


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("dtype", FLOAT8_FORMATS, ids=format_name)
@pytest.mark.parametrize("is_damaged", [False, True], ids=["finite", "damaged"])
def test_every_float8_code_as_a_weight(backend, is_brief, rows, dtype, is_damaged):
    if is_brief and rows > 3:
        pytest.skip("needs a GPU or --exhaustive")
    rig, codes = Rig(backend, seed=0), torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 128)
    if not is_damaged:
        codes *= codes.view(dtype).float().isfinite()
    weight = backend.lay_out(rig.place(float8_blocks(codes.view(dtype), 0.25)), FLOAT8_FORMATS[dtype])
    x, out = rig.place(torch.eye(rows, 128), BF16), rig.output(rows, 256)
    rig.run(Linear(x, weight, out, precision=BF16))
    wanted = x.cpu().float() @ (codes.view(dtype).float() * 0.25).T
    torch.testing.assert_close(out.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [3, 20])
def test_rows_keep_to_themselves_when_zero_or_not_a_number(backend, rows):
    rig = Rig(backend, seed=0)
    x = rig.normal(rows, 64)
    x[0], x[1, 40] = 0, torch.nan
    out = rig.output(rows, 32)
    rig.run(Linear(rig.rows(x), rig.matrix(rig.normal(32, 64), Q8_0), out))
    assert (out[0] == 0).all()
    assert out[1].isnan().all()
    assert out[2:].isfinite().all()


@pytest.mark.parametrize("stored_as", [F16, Q4_0], ids=format_name)
@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.usefixtures("on_one_isa")
def test_float16_leaves_room_for_a_huge_residual_and_hidden_values(backend, stored_as, rows):
    def case(rig):
        residual, hidden = rig.rows(rig.normal(rows, 64, scale=3e5)), rig.rows(rig.normal(rows, 96, scale=2e5))
        down, up = (rig.matrix(rig.normal(*shape, scale=0.1), stored_as) for shape in ((64, 96), (32, 64)))
        out = rig.output(rows, 32, F16)
        rig.run(
            Linear(hidden, down, residual, epilogue=epilogues.add_residual, precision=F16),
            Linear(residual, up, out, Norm(rig.place(torch.ones(64)), 1e-6), precision=F16),
        )
        return [residual, out]

    check(backend, case, 0.02 if stored_as == Q4_0 else 0.003)
