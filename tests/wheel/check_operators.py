"""Runs each operator of an installed wheel on NumPy arrays, against its maths in float64. It needs only NumPy."""

import numpy as np

import seqfuse

LENGTH = 70
random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape).astype(np.float32)


def fraction(*shape):
    return random.uniform(0.05, 0.95, shape).astype(np.float32)


def wide(*arrays):
    return [x.astype(np.float64) for x in arrays]


def attention():
    q, k, v = (normal(1, LENGTH, 2, 24) for _ in range(3))
    weights = np.tril(np.exp(np.einsum("bihd,bjhd->bhij", *wide(q, k)) / 24**0.5))
    expected = np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdims=True), v)
    yield "attention", seqfuse.attention(q, k, v, causal=True), expected
    yield "attention, decoding", seqfuse.attention(q[:, -1:], k, v), expected[:, -1:]
    caches = k.copy(), v.copy()
    caches[0][:, -1] = caches[1][:, -1] = np.nan
    step = seqfuse.attention_with_cache(q[:, -1:], *caches, k[:, -1:], v[:, -1:], cache_lengths=np.int32([LENGTH - 1]))
    yield "attention_with_cache", step, expected[:, -1:]


def rotary():
    x, angles = normal(1, LENGTH, 2, 24), normal(LENGTH, 12)
    turned = (x[..., :12] + 1j * x[..., 12:]) * np.exp(1j * wide(angles)[0][:, None])
    yield "rotary", seqfuse.rotary(x, np.cos(angles), np.sin(angles)), np.concatenate([turned.real, turned.imag], -1)


def convolution():
    x, weight = normal(2, 5, LENGTH), normal(5, 4)
    padded = np.pad(*wide(x), ((0, 0), (0, 0), (3, 0)))
    expected = sum(weight[:, tap, None] * padded[..., tap : tap + LENGTH] for tap in range(4))
    yield "causal_conv1d", seqfuse.causal_conv1d(x, weight), expected
    state = x[..., -4:-1].copy()
    yield "causal_conv1d_update", seqfuse.causal_conv1d_update(x[..., -1].copy(), state, weight), expected[..., -1]


def scan():
    u, delta, A = normal(1, 5, LENGTH), fraction(1, 5, LENGTH), -fraction(5, 16)
    B, C = normal(1, 16, LENGTH), normal(1, 16, LENGTH)
    h, expected, state, steps = np.zeros((1, 5, 16)), [], np.zeros((1, 5, 16), np.float32), []
    for t in range(LENGTH):
        token = [x[..., t].copy() for x in (u, delta, B, C)]
        u_t, delta_t, B_t, C_t = wide(*token)
        h = np.exp(delta_t[..., None] * A) * h + (delta_t * u_t)[..., None] * B_t[:, None]
        expected.append((h * C_t[:, None]).sum(-1))
        steps.append(seqfuse.selective_state_update(state, *token[:2], A, *token[2:]))
    yield "selective_scan", seqfuse.selective_scan(u, delta, A, B, C), np.stack(expected, -1)
    yield "selective_state_update", np.stack(steps), np.stack(expected)


def ssd():
    x, dt, A = normal(1, LENGTH, 1, 24), fraction(1, LENGTH, 1), -fraction(1)
    B, C = normal(1, LENGTH, 1, 16), normal(1, LENGTH, 1, 16)
    h, expected = 0, []
    for x_t, dt_t, B_t, C_t in zip(*(each[0, :, 0] for each in wide(x, dt, B, C)), strict=True):
        h = np.exp(dt_t * A[0]) * h + dt_t * np.outer(x_t, B_t)
        expected.append(h @ C_t)
    yield "ssd", seqfuse.ssd(x, dt, A, B, C)[0, :, 0], np.stack(expected)


def delta_rule():
    q, k, v = normal(1, LENGTH, 1, 16), normal(1, LENGTH, 1, 16) / 6, normal(1, LENGTH, 1, 24)
    inputs = q, k, v, -fraction(1, LENGTH, 1), fraction(1, LENGTH, 1)
    state, expected = np.zeros((16, 24)), []
    for q_t, k_t, v_t, g_t, beta_t in zip(*(each[0, :, 0] for each in wide(*inputs)), strict=True):
        state = np.exp(g_t) * state
        state = state + np.outer(k_t, beta_t * (v_t - k_t @ state))
        expected.append(q_t @ state / 4)
    for function in (seqfuse.gated_delta_rule, seqfuse.gated_delta_rule_step):
        yield function.__name__, function(*inputs)[0, :, 0], np.stack(expected)


def norms():
    x, weight = normal(3, 100), normal(100)
    (exact,) = wide(x)
    for function, centred in ((seqfuse.rms_norm, exact), (seqfuse.layer_norm, exact - exact.mean(-1, keepdims=True))):
        expected = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * weight
        yield function.__name__, function(x, weight), expected


def main():
    for isa in seqfuse.cpu_isas():
        seqfuse.set_setting("cpu_isa", isa)
        for family in (attention, rotary, convolution, scan, ssd, delta_rule, norms):
            for name, result, expected in family():
                error = np.abs(result - expected).max() / np.abs(expected).max()
                print(f"{isa:8}{name:26}{error:.1e}")
                assert result.shape == expected.shape
                assert error < 1e-5


if __name__ == "__main__":
    main()
