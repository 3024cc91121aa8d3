"""Each optimizer's rule in float64, written from its paper or from TensorFlow's documentation of it."""

import torch

SHAPES = [(33, 70), (5,), (), (0, 4), (2, 3, 17), (1,)]


def drawn(seed, device="cpu", dtype=torch.float32, shapes=SHAPES):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=random).bfloat16().to(device, dtype) for shape in shapes]


def _shrink(x, threshold):
    return x.sign() * (x.abs() - threshold).clamp(min=0)


def _averaged(state, name, new, decay):
    state[name] = decay * state.get(name, 0) + (1 - decay) * new
    return state[name]


def _squares(state, g):
    state["n"] = state.get("n", 0.1) + g * g
    return state["n"]


def gradient_descent(w, g, state, lr, l1=0, l2=0):
    return _shrink(w - lr * g, lr * l1) / (1 + lr * l2)


def adagrad(w, g, state, lr, l1=0, l2=0):
    return gradient_descent(w, g, state, lr / _squares(state, g).sqrt(), l1, l2)


def adagrad_da(w, g, state, lr, l1, l2, warm_start):
    """The minimum of G w + t (l1 |w| + l2 w^2 / 2) + sqrt(n) (w - centre)^2 / (2 lr)."""
    centre, root = state.setdefault("centre", w * warm_start), _squares(state, g).sqrt()
    t = state["t"] = state.get("t", 0) + 1
    state["G"] = state.get("G", 0) + g
    return _shrink(root * centre / lr - state["G"], l1 * t) / (l2 * t + root / lr)


def ftrl(w, g, state, lr, l1, l2, warm_start, l2_shrinkage=0, lr_power=-0.5):
    before = state.get("n", 0.1) ** -lr_power / lr
    after = _squares(state, g) ** -lr_power / lr
    z = state.get("z", -(w * (before + 2 * l2) + w.sign() * l1) * warm_start)
    state["z"] = z + g + 2 * l2_shrinkage * w - (after - before) * w
    return -_shrink(state["z"], l1) / (after + 2 * l2)


def follow_edit(rule, old, new, state, lr, l1=0, l2=0, lr_power=-0.5, **_):
    """Two rules solve for the weight. Their linear terms become those for which the new weight is the minimum."""
    if rule is ftrl:
        slope = torch.where(new == 0, -state["z"].clamp(-l1, l1), l1 * new.sign())
        state["z"] = -(new * (state["n"] ** -lr_power / lr + 2 * l2) + slope)
    elif rule is adagrad_da:
        t, curvature = state["t"], state["n"].sqrt() / lr
        at_zero = (curvature * state["centre"] - state["G"]).clamp(-l1 * t, l1 * t)
        slope = torch.where(new == 0, at_zero, l1 * t * new.sign())
        state["centre"] = state["centre"] + new - old
        state["G"] = curvature * (state["centre"] - new) - l2 * t * new - slope


def adadelta(w, g, state, lr, rho=0.9, eps=1e-6):
    step = g * ((state.get("u", 0) + eps) / (_averaged(state, "n", g * g, rho) + eps)).sqrt()
    _averaged(state, "u", step * step, rho)
    return w - lr * step


def adamax(w, g, state, lr, betas=(0.9, 0.999), eps=1e-8):
    t = state["t"] = state.get("t", 0) + 1
    state["v"] = torch.maximum(betas[1] * state.get("v", 0 * g), g.abs())
    return w - lr / (1 - betas[0] ** t) * _averaged(state, "m", g, betas[0]) / (state["v"] + eps)


def adam(w, g, state, lr, betas=(0.9, 0.999), eps=1e-8, amsgrad=False):
    t = state["t"] = state.get("t", 0) + 1
    square = _averaged(state, "n", g * g, betas[1])
    if amsgrad:
        square = state["most"] = torch.maximum(state.get("most", square), square)
    mean = _averaged(state, "m", g, betas[0]) / (1 - betas[0] ** t)
    return w - lr * mean / ((square / (1 - betas[1] ** t)).sqrt() + eps)


def sgd(w, g, state, lr, momentum, dampening):
    state["v"] = momentum * state["v"] + (1 - dampening) * g if "v" in state else g
    return w - lr * state["v"]


def rms_prop(w, g, state, lr, rho=0.9, momentum=0, eps=1e-7, centered=False):
    variance = _averaged(state, "n", g * g, rho) - centered * _averaged(state, "m", g, rho) ** 2
    state["step"] = momentum * state.get("step", 0) + lr * g / (variance + eps).sqrt()
    return w - state["step"]


def add_sign(w, g, state, lr, alpha, sign_decay):
    return w - lr * (alpha + sign_decay * g.sign() * _averaged(state, "m", g, 0.9).sign()) * g


def power_sign(w, g, state, lr, logbase, sign_decay):
    return w - lr * (logbase * sign_decay * g.sign() * _averaged(state, "m", g, 0.9).sign()).exp() * g


_PENALTIES = {"l1": 0.3, "l2": 0.2}
# A name for the case: the class, its settings, and the rule that takes the same ones.
CASES = {
    "GradientDescent": ("GradientDescent", {}, gradient_descent),
    "ProximalGradientDescent": ("ProximalGradientDescent", _PENALTIES, gradient_descent),
    "Adagrad": ("Adagrad", {}, adagrad),
    "ProximalAdagrad": ("ProximalAdagrad", _PENALTIES, adagrad),
    "AdagradDA": ("AdagradDA", {**_PENALTIES, "warm_start": True}, adagrad_da),
    "AdagradDA-cold": ("AdagradDA", {**_PENALTIES, "warm_start": False}, adagrad_da),
    "Ftrl": ("Ftrl", {**_PENALTIES, "warm_start": True, "l2_shrinkage": 0.1}, ftrl),
    "Ftrl-power": ("Ftrl", {**_PENALTIES, "warm_start": True, "lr_power": -0.7}, ftrl),
    "Ftrl-cold": ("Ftrl", {**_PENALTIES, "warm_start": False, "l2_shrinkage": 0.1}, ftrl),
    "Adadelta": ("Adadelta", {"rho": 0.8, "eps": 1e-2}, adadelta),
    "Adamax": ("Adamax", {"betas": (0.8, 0.9), "eps": 1e-2}, adamax),
    "Adam": ("Adam", {"betas": (0.8, 0.9), "eps": 1e-2, "amsgrad": True}, adam),
    "SGD": ("SGD", {"momentum": 0.8, "dampening": 0.3}, sgd),
    "RMSProp": ("RMSProp", {"eps": 1e-2}, rms_prop),
    "RMSProp-centered": ("RMSProp", {"centered": True, "momentum": 0.5, "eps": 1e-2}, rms_prop),
    "AddSign": ("AddSign", {"alpha": 1.2, "sign_decay": 0.7}, add_sign),
    "PowerSign": ("PowerSign", {"logbase": 0.6, "sign_decay": 0.7}, power_sign),
}
